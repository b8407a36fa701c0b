"""The checks of lesson 01."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .judging import Grade, NotYet, Row, launch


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


def seed_rank(attempt: Any, options: dict[str, Any]) -> Grade:
    return Grade(True, "all three generators are seeded", _judge(_draw_from_each, attempt, options))


def _add_noise(rank: int, world_size: int, attempt: Any, seed: int) -> dict[str, float]:
    noise = attempt(seed, rank)
    return {f"the noise of batch {n}": float(noise(torch.zeros(4, 1, 8, 8)).sum()) for n in (1, 2)}


def noise(attempt: Any, options: dict[str, Any]) -> Grade:
    rows = _judge(_add_noise, attempt, options)
    if len(set(launch(_add_noise, options, attempt, 7).results[0].values())) == 1:
        raise NotYet("every batch gets the same noise; seed once, not at each call")
    return Grade(True, "the noise repeats between runs, and is new for each rank and batch", rows)
