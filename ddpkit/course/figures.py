"""The lessons' pictures whose drawing code would teach nothing about DDP."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from torch.utils.data import TensorDataset

from ..api.run import Run
from ..views.palette import BAD, FAINT, INK, MUTED
from ..views.style import Picture, new_figure, rank_style
from .digits import load_digits

Deliveries = Sequence[Sequence[Sequence[int]]]  # by rank, then by epoch: the indices of the images


def draw_digits(digits: TensorDataset, count: int = 12) -> Picture:
    figure, axes = new_figure(1, count, size=(8, 1.35))
    figure.suptitle(f"The first {count} of {len(digits):,} images, with their labels")
    for one, image, label in zip(axes, *digits.tensors):
        one.imshow(image[0].cpu().numpy(), cmap="gray_r")
        one.set(xticks=[], yticks=[], xlabel=str(int(label)))
        one.spines[:].set_visible(False)
    return figure


def draw_deliveries(panels: Mapping[str, Deliveries], images: int) -> Picture:
    """Which rank saw which of the first training images in which epoch, in a panel for each title."""
    first = next(iter(panels.values()))
    height = 0.45 + 0.17 * len(first[0]) * (len(first) + 0.6)
    size = (9, 1.0 + height * len(panels))
    ratios = [height - 0.45] * len(panels) + [0.33]
    figure, axes = new_figure(len(panels) + 1, 1, size=size, sharex=True, height_ratios=ratios)
    for one, (title, seen) in zip(axes, panels.items()):
        epochs, lane = len(seen[0]), 0.8 / len(seen)
        missed = repeated = 0
        for epoch in range(epochs):
            times = Counter(index for by_epoch in seen for index in by_epoch[epoch])
            unseen = [index for index in range(images) if not times[index]]
            twice = [index for index in range(images) if times[index] > 1]
            missed, repeated = missed + len(unseen), repeated + len(twice)
            one.bar(twice, 0.9, 0.8, epoch - 0.45, color=FAINT, label="seen more than once" if twice else "")
            one.plot(unseen, [epoch] * len(unseen), "x", color=BAD, label="never seen" if unseen else "")
            one.axhline(epoch + 0.5, color=MUTED, linewidth=0.5)
            for rank, by_epoch in enumerate(seen):
                heights = [epoch + lane * (rank + 0.5) - 0.4] * len(by_epoch[epoch])
                one.plot(
                    by_epoch[epoch], heights, **rank_style(rank) | {"linestyle": ""}, label=f"rank {rank}"
                )
        one.set_title(f"{title}: {repeated} repeated, {missed} missed", fontsize=11)
        one.set(ylabel="epoch", ylim=(epochs - 0.5, -0.5))
        one.set_yticks(range(epochs), [str(epoch + 1) for epoch in range(epochs)])  # as findings count them
        one.tick_params(bottom=False)
    for index, image in enumerate(load_digits()[0].tensors[0][:images]):
        axes[-1].imshow(
            image[0].numpy(), cmap="gray_r", extent=(index - 0.45, index + 0.45, 0, 1), aspect="auto"
        )
    axes[-1].set(xlim=(-0.6, images - 0.4), xticks=range(images), yticks=[], xlabel="image")
    axes[-1].spines[:].set_visible(False)
    keys = {label: key for one in axes for key, label in zip(*one.get_legend_handles_labels())}
    figure.legend(
        [keys[label] for label in sorted(keys)], sorted(keys), loc="outside right center", frameon=False
    )
    return figure


def draw_graphs(runs: Mapping[str, Run]) -> Picture:
    """The graphs that torch.compile captured in each run: a box for each, holding its ops."""
    figure, axes = new_figure(size=(9, 0.9 + 0.6 * len(runs)))
    for row, run in enumerate(runs.values()):
        start = 0.0
        for code in run.graphs:
            # Lines that begin with l_ only rename an input.
            text = " → ".join(re.findall(r"^ +(?!l_)(\w+) = ", code, re.MULTILINE))
            axes.barh(row, len(text) + 3, 0.6, start, color=FAINT, edgecolor=INK)
            axes.text(start + len(text) / 2 + 1.5, row, text, ha="center", va="center", fontsize=10)
            start += len(text) + 5
    axes.set(title="What the compiler was given: each box is one graph", xlabel="order of execution →")
    axes.set(xticks=[], yticks=range(len(runs)), yticklabels=list(runs), ylim=(len(runs) - 0.5, -0.5))
    axes.set_xlim(left=-1)
    return figure
