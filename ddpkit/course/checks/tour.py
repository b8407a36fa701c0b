"""The checks of lesson 00."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ...api.in_rank import device
from ..digits import load_digits
from .judging import Grade, NotYet, close, launch


def _values_of(rank: int) -> torch.Tensor:
    """More values, and larger ones, on each rank, so that a mean of means is wrong."""
    return torch.arange(2.0 + 3 * rank) + 10 * rank


def _take_mean(rank: int, world_size: int, attempt: Any) -> Any:
    mean = attempt(_values_of(rank).to(device()))
    return mean.tolist() if isinstance(mean, torch.Tensor) else mean


def global_mean(attempt: Any, options: dict[str, Any]) -> Grade:
    means = launch(_take_mean, options, attempt).results
    values = [_values_of(rank) for rank in range(len(means))]
    target = float(torch.cat(values).mean())
    rows = [
        (f"rank {rank}, with {len(values[rank])} values", mean, target) for rank, mean in enumerate(means)
    ]
    if all(close(mean, target) for mean in means):
        return Grade(True, "every rank has the mean of all the values", rows)
    if close(means[0], float(torch.stack([own.mean() for own in values]).mean())):
        raise NotYet("that is the mean of the ranks' means, but they hold different numbers of values", rows)
    raise NotYet("not every rank has the mean of all the values", rows)


def _both_gradients(rank: int, world_size: int, attempt: Any) -> list[tuple[str, Any, Any]]:
    torch.manual_seed(0)
    images, labels = load_digits(device())[0][rank:64:world_size]
    plain = nn.Sequential(nn.Flatten(), nn.Linear(64, 10)).to(device())
    wrapped = DDP(copy.deepcopy(plain))
    for model in (plain, wrapped):
        F.cross_entropy(model(images), labels).backward()
    attempt(plain)
    pairs = zip(plain.named_parameters(), wrapped.parameters())
    return [(name.partition(".")[2], yours.grad, ddps.grad) for (name, yours), ddps in pairs]


def average_gradients(attempt: Any, options: dict[str, Any]) -> Grade:
    results = launch(_both_gradients, options, attempt).results
    found = [(f"rank {rank}, {name}", a, b) for rank, result in enumerate(results) for name, a, b in result]
    rows = [(f"{case}: gradient norm", float(a.norm()), float(b.norm())) for case, a, b in found]
    if all(torch.allclose(a, b, atol=1e-6) for _, a, b in found):
        return Grade(True, "your gradients are DDP's, on every rank", rows)
    if all(torch.allclose(a, b * len(results), atol=1e-6) for _, a, b in found):
        raise NotYet("that is the sum of the gradients, and DDP leaves their mean", rows)
    raise NotYet("your gradients are not the ones that DDP leaves", rows)
