"""The checks of lesson 02."""

from typing import Any

import torch

from ...api.run import recording_of
from ...diagnosis.hangs.mismatch import predict_for_nccl
from .judging import Grade, NotYet, close, launch


def _cases(world_size: int) -> dict[str, set[int]]:
    return {
        "nobody wishes": set(),
        "the last rank wishes": {world_size - 1},
        "rank 0 wishes": {0},
        "all wish": set(range(world_size)),
    }


def _vote(rank: int, world_size: int, attempt: Any, wishing: set[int]) -> bool:
    return bool(attempt(rank in wishing))


def anyone(attempt: Any, options: dict[str, Any]) -> Grade:
    size = options["world_size"]
    rows = [
        (case, launch(_vote, options, attempt, wishing).results, [bool(wishing)] * size)
        for case, wishing in _cases(size).items()
    ]
    for case, answers, target in rows:
        if answers != target:
            raise NotYet(f"when {case} to stop, every rank should answer {target[0]}", rows)
    return Grade(True, "the ranks reach one decision, whoever wishes to stop", rows)


def _go_round(rank: int, world_size: int, attempt: Any, parcels: list[float]) -> Any:
    received = attempt(rank, world_size, torch.tensor([parcels[rank]]))
    return received.item() if isinstance(received, torch.Tensor) else received


def pass_right(attempt: Any, options: dict[str, Any]) -> Grade:
    parcels = [float(17 + 25 * rank**2) for rank in range(options["world_size"])]
    run = launch(_go_round, {**options, "device": "cpu"}, attempt, parcels)
    received = run.results
    rows = [(f"rank {rank} receives", value, parcels[rank - 1]) for rank, value in enumerate(received)]
    if not all(close(value, target) for _, value, target in rows):
        raise NotYet("nothing hangs, but not every rank returns its left neighbour's parcel", rows)
    if hang := predict_for_nccl(recording_of(run).ranks, every_call=True):
        raise NotYet("it gets through on Gloo, but would hang on NCCL", rows, [hang])
    return Grade(True, "every parcel moved one place to the right", rows)
