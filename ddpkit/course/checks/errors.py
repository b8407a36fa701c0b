"""The checks of lesson 06a."""

import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from .judging import Grade, NotYet, close, launch

LOSSES = [0.5, 2.0, 1.0, 4.0]
# the case -> which samples have a label, and the mean of their losses
BATCHES = {
    "all labelled": ([True] * 4, 1.875),
    "one labelled": ([False, True, False, False], 2.0),
    "two labelled": ([True, False, True, False], 0.75),
    "none labelled": ([False] * 4, 0.0),
}
WORDS = "zero one two"
SECONDS_TO_BUILD = 0.2


def labelled_mean(attempt: Any, options: dict[str, Any]) -> Grade:
    rows, complaints = [], []
    for case, (labelled, target) in BATCHES.items():
        losses, has_label = torch.tensor(LOSSES, requires_grad=True), torch.tensor(labelled)
        mean = attempt(losses, has_label)
        rows.append((case, float(mean.detach()) if isinstance(mean, torch.Tensor) else mean, target))
        if not isinstance(mean, torch.Tensor) or not close(mean.detach(), target):
            complaints.append(f"with {case}, the loss should be {target:g}")
        elif not mean.requires_grad or (gradient := _gradient(mean, losses)) is None:
            complaints.append(f"with {case}, no gradient reaches the model, so the other ranks would wait")
        elif not torch.allclose(gradient, has_label / max(sum(labelled), 1), atol=1e-5):
            complaints.append(f"with {case}, the loss is right, but its gradient is {gradient.tolist()}")
    if complaints:
        raise NotYet(complaints[0], rows)
    return Grade(True, "the loss and its gradient are finite, even with no label", rows)


def _gradient(mean: torch.Tensor, losses: torch.Tensor) -> torch.Tensor | None:
    return torch.autograd.grad(mean, losses, allow_unused=True)[0]


def _share(rank: int, world_size: int, attempt: Any, folder: str) -> tuple[Any, int]:
    """What this rank got, and how often it built it."""
    builds = []

    def build() -> str:
        builds.append(rank)
        time.sleep(SECONDS_TO_BUILD)
        return WORDS

    return attempt(Path(folder, "vocabulary.txt"), build), len(builds)


def vocabulary(attempt: Any, options: dict[str, Any]) -> Grade:
    with tempfile.TemporaryDirectory() as folder:
        try:
            texts, builds = zip(*launch(_share, options, attempt, folder).results)
        except NotYet as shortfall:  # the folder's name would tell a learner nothing
            for finding in shortfall.grade.findings:
                finding.headline = finding.headline.replace(f"{folder}/", "")
                finding.notes = [note.replace(f"{folder}/", "") for note in finding.notes]
            shortfall.grade.message = shortfall.grade.message.replace(f"{folder}/", "")
            raise
        file = Path(folder, "vocabulary.txt")
        is_saved = file.exists() and file.read_text() == WORDS
    rows = [(f"rank {rank}", text, WORDS) for rank, text in enumerate(texts)]
    if set(texts) != {WORDS}:
        raise NotYet("not every rank gets the text", rows)
    if sum(builds) != 1:
        raise NotYet(f"it is built {sum(builds)} times, and once is enough", rows)
    if not is_saved:
        raise NotYet("the text should end up in the file", rows)
    return Grade(True, "it is built once, and no rank reads it too early", rows)
