"""The checks of lesson 01."""

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...api.in_rank import seed_everything
from ..digits import load_digits
from .judging import Grade, NotYet, Row, launch

LEAST_LIKENESS = 0.2  # the correlation of noisy images with the clean ones; chance gives about 0.02


def _judge(job: Callable[..., Any], attempt: Any, options: dict[str, Any]) -> list[Row]:
    """Run a job that returns named draws: twice with one seed, then with another."""
    first, again, other = (launch(job, options, attempt, seed).results for seed in (7, 7, 1234))
    rows: list[Row] = []
    for name in first[0]:
        draws, repeat, reseeded = ([result[name] for result in run] for run in (first, again, other))
        if draws != repeat:
            state = "differs between runs"
        elif len(set(draws)) < len(draws):
            state = "is the same on several ranks"
        else:
            state = "ignores the seed" if draws == reseeded else "repeats, and differs by rank"
        rows.append((name, state, "repeats, and differs by rank"))
    for name, state, target in rows:
        if state != target:
            raise NotYet(f"{name} {state}", rows)
    return rows


def _draw_from_each(rank: int, world_size: int, attempt: Any, seed: int) -> dict[str, float]:
    attempt(seed, rank)
    return {
        "`torch.rand`": torch.rand(()).item(),
        "`np.random.rand`": np.random.rand(),
        "`random.random`": random.random(),
    }


def _leans_on_ddpkit(rank: int, world_size: int, attempt: Any) -> bool:
    called = set()
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code))
    try:
        attempt(7, rank)
    finally:
        sys.setprofile(None)
    return seed_everything.__code__ in called


def seed_rank(attempt: Any, options: dict[str, Any]) -> Grade:
    if any(launch(_leans_on_ddpkit, options, attempt).results):
        raise NotYet("that calls `ddpkit.seed_everything`; seed each of the three generators yourself")
    return Grade(True, "all three generators are seeded", _judge(_draw_from_each, attempt, options))


def _add_noise(rank: int, world_size: int, attempt: Any, seed: int) -> dict[str, float]:
    noise = attempt(seed, rank)
    return {f"the noise of batch {n}": float(noise(torch.full((4, 1, 8, 8), 0.5)).sum()) for n in (1, 2)}


def _flaw_in_noisy_digits(rank: int, world_size: int, attempt: Any) -> str:
    clean = load_digits()[0].tensors[0][:64]
    noisy = torch.as_tensor(attempt(7, rank)(clean.clone())).float()
    if noisy.shape != clean.shape:
        return "it should return images of the shape that it was given"
    if not torch.corrcoef(torch.stack([noisy.flatten(), clean.flatten()]))[0, 1] > LEAST_LIKENESS:
        return "the images are lost; return them with the noise added"
    if (noisy - clean).std() < 1e-4:
        return "every pixel moves by the same amount; draw the noise for each pixel"
    return ""


def noise(attempt: Any, options: dict[str, Any]) -> Grade:
    if flaw := next(filter(None, launch(_flaw_in_noisy_digits, options, attempt).results), ""):
        raise NotYet(flaw)
    rows = _judge(_add_noise, attempt, options)
    if len(set(launch(_add_noise, options, attempt, 7).results[0].values())) == 1:
        raise NotYet("every batch gets the same noise; seed once, not at each call")
    return Grade(True, "the noise repeats between runs, and is new for each rank and batch", rows)
