"""Steps by layers: where two runs differ, and where the replicas of one run do."""

import math
import textwrap
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ..diagnosis.repeats.differences import Difference, layer_table, parameter_names
from ..diagnosis.replicas.drift import differing_by_step
from ..records.events import Step
from ..records.finding import listed
from ..records.recording import Recording
from .palette import BAD, FAINT
from .style import Picture, literal, new_figure, say_instead

MOST_ROWS = 20
MOST_COLUMNS = 300
SHADES = (FAINT, "#a9a0d6", "#3b3470")  # from light to dark, so that they differ without colour too
SAME, GRADIENT_DIFFERS, WEIGHTS_DIFFER = range(len(SHADES))
MOST_RULED_STEPS = 60

Cells = dict[tuple[str, int], int]  # parameter and step -> shade


def between_runs(a: Recording, b: Recording, difference: Difference | None) -> Picture:
    cells: Cells = {}
    for row in layer_table(a, b):
        key = row["parameter"], row["step"]
        shade = GRADIENT_DIFFERS if row["gradient_differs"] else SAME
        if row["weights_differ"]:
            shade = WEIGHTS_DIFFER
        cells[key] = max(cells.get(key, SAME), shade)  # the worst of the ranks
    title = f"the runs first differ {difference}" if difference else "the runs are bit-identical"
    meanings = {
        SAME: "same bits",
        GRADIENT_DIFFERS: "gradient differs",
        WEIGHTS_DIFFER: "weights differ after the step",
    }
    if difference is None or difference.step is None:
        return _map(cells, title, meanings, None, [])
    return _map(cells, title, meanings, difference.step, difference.names)


def between_replicas(recording: Recording) -> Picture:
    table = differing_by_step(recording.ranks) if len(recording.ranks) > 1 else {}
    names: dict[str, None] = {}
    for process in list(recording.ranks.values())[:1]:
        for step in {step.optimizer: step for step in process.all(Step)}.values():
            names |= dict.fromkeys(parameter_names(process, step))
    cells = {(name, step): SAME for name in names for step in table}
    cells |= {(name, step): WEIGHTS_DIFFER for step, differing in table.items() for name in differing}
    first = next((step for step, differing in table.items() if differing), None)
    title = f"the replicas first differ at step {first}" if first else "the replicas agree after every step"
    meanings = {SAME: "same bits on all ranks", WEIGHTS_DIFFER: "ranks differ"}
    return _map(cells, title if cells else "replica drift", meanings, first, table.get(first or 0, []))


def _map(cells: Cells, title: str, meanings: dict[int, str], first: int | None, marked: list[str]) -> Picture:
    labels, row_of = _rows(list(dict.fromkeys(name for name, _ in cells)))
    figure, axes = new_figure(size=(8.0, 1.7 + 0.19 * len(labels)))
    figure.suptitle("\n".join(literal(line, 100) for line in textwrap.wrap(title, 95)[:3]), fontsize=10)
    axes.set_xlabel("optimizer step", fontsize=9)
    axes.set_ylabel("parameter", fontsize=9)
    if not cells:
        say_instead(axes, "there are no watched optimizer steps to set side by side")
        return figure
    steps = max(step for _, step in cells)
    columns = min(steps, MOST_COLUMNS)
    grid = np.full((len(labels), columns), np.nan)
    for (name, step), shade in cells.items():
        at = row_of[name], (step - 1) * columns // steps
        grid[at] = np.fmax(grid[at], shade)  # an empty cell holds NaN
    extent = (0.5, steps + 0.5, len(labels) - 0.5, -0.5)
    shades = ListedColormap(SHADES)
    axes.imshow(
        grid,
        cmap=shades,
        vmin=SAME,
        vmax=WEIGHTS_DIFFER,
        aspect="auto",
        interpolation="nearest",
        extent=extent,
    )
    axes.hlines(np.arange(len(labels) - 1) + 0.5, *extent[:2], color="white", linewidth=1)
    if steps <= MOST_RULED_STEPS:
        axes.vlines(np.arange(1, steps) + 0.5, *extent[2:], color="white", linewidth=0.6)
    axes.set_yticks(range(len(labels)), [literal(label, 40) for label in labels], fontsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    handles: list[Any] = [Patch(color=SHADES[shade], label=meaning) for shade, meaning in meanings.items()]
    if first is not None:
        rows = sorted({row_of[name] for name in marked if name in row_of})
        handles.append(_mark(axes, min(max(first, 0.5), steps + 0.5), rows))
    axes.set(xlim=extent[:2], ylim=extent[2:])
    figure.legend(handles=handles, loc="outside lower center", ncols=4, fontsize=8, frameon=False)
    return figure


def _mark(axes: Any, step: float, rows: list[int]) -> Any:
    """Crosses on the parameters that differed first, or a line when it was something else that did."""
    look = {"color": BAD, "label": "first difference", "clip_on": False, "zorder": 5}
    if rows:
        return axes.plot([step] * len(rows), rows, "X", markersize=9, markeredgecolor="white", **look)[0]
    return axes.axvline(step, linestyle="--", linewidth=2, **look)


def _rows(names: list[str]) -> tuple[list[str], dict[str, int]]:
    """A row for each parameter; of a larger model, for each layer, or for each run of layers."""
    layer_of = {name: name if len(names) <= MOST_ROWS else name.rpartition(".")[0] or name for name in names}
    layers = list(dict.fromkeys(layer_of.values()))
    size = max(1, math.ceil(len(layers) / MOST_ROWS))
    chunks = [layers[start : start + size] for start in range(0, len(layers), size)]
    row_of = {layer: row for row, chunk in enumerate(chunks) for layer in chunk}
    labels = [listed(chunk, most=1) for chunk in chunks]
    return labels, {name: row_of[layer] for name, layer in layer_of.items()}
