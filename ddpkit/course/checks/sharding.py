"""The checks of lesson 06."""

from typing import Any

import torch
from torch import nn
from torch.utils.data import DistributedSampler, TensorDataset

from ...api.in_rank import device
from .judging import Grade, NotYet, close, launch

EPOCHS = 3
HELD_BACK = 23  # a prime, so that no number of ranks divides it


def _deliver(rank: int, world_size: int, attempt: Any, images: int) -> list[list[int]]:
    epochs = attempt(TensorDataset(torch.arange(images)), rank, EPOCHS)
    return [[int(index) for (batch,) in loader for index in batch] for loader in epochs]


def _target(rank: int, world_size: int, images: int) -> list[list[int]]:
    sampler: DistributedSampler[Any] = DistributedSampler(
        TensorDataset(torch.arange(images)), world_size, rank
    )
    shards = []
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        shards.append(list(sampler))
    return shards


def epochs_of(attempt: Any, options: dict[str, Any]) -> Grade:
    from ..figures import draw_deliveries

    size = options["world_size"]
    images = 24 - 24 % size
    seen = launch(_deliver, {**options, "watch": "collectives"}, attempt, images).results
    if any(len(epochs) != EPOCHS for epochs in seen):
        raise NotYet(f"asked for {EPOCHS} epochs, it should yield {EPOCHS} loaders on every rank")
    target = [_target(rank, size, images) for rank in range(size)]
    figure = draw_deliveries({"Yours": seen, "One right answer": target}, images)
    by_epoch = list(zip(*seen))
    if any(
        sorted(index for shard in shards for index in shard) != list(range(images)) for shards in by_epoch
    ):
        return Grade(False, "in each epoch, each image should go to exactly one rank", figure=figure)
    if any(len(shard) != images // size for shards in by_epoch for shard in shards):
        return Grade(False, "the ranks get different numbers of images, which would hang DDP", figure=figure)
    if len({str([sorted(shard) for shard in shards]) for shards in by_epoch}) < EPOCHS:
        return Grade(
            False, "the shards fit together, but they are not dealt anew in each epoch", figure=figure
        )
    return Grade(True, "each image once in each epoch, and a new deal every time", figure=figure)


def _score(rank: int, world_size: int, attempt: Any, wrong: list[int]) -> tuple[float, int]:
    """The accuracy, and how many images this rank gave to the model."""
    labels = torch.arange(HELD_BACK, device=device()) % 10
    guesses = labels.clone()
    guesses[wrong] = (guesses[wrong] + 1) % 10
    # The "images" are the logits themselves, so the true accuracy is known.
    dataset = TensorDataset(torch.eye(10, device=device())[guesses], labels)
    model, batch_sizes = nn.Identity(), []
    model.register_forward_hook(lambda module, inputs, logits: batch_sizes.append(logits.numel() // 10))
    return float(attempt(model, dataset)), sum(batch_sizes)


def exact_accuracy(attempt: Any, options: dict[str, Any]) -> Grade:
    rows = []
    for wrong in ([0, 6, 12], [5, 9, 20, 21, 22]):
        scores, shares = zip(*launch(_score, options, attempt, wrong).results)
        target = 1 - len(wrong) / HELD_BACK
        worst = max(scores, key=lambda score: abs(score - target))
        rows.append((f"{HELD_BACK - len(wrong)} of {HELD_BACK} right", worst, target))
    if not all(close(score, target) for _, score, target in rows):
        raise NotYet("not every rank has the accuracy in which each image counts exactly once", rows)
    if max(shares) >= HELD_BACK:
        raise NotYet(
            f"the accuracy is right, but one rank scores all {HELD_BACK} images; share the work", rows
        )
    return Grade(True, "every rank has the exact accuracy", rows)
