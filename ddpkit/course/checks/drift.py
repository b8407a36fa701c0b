"""The checks of lesson 03."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ...api.in_rank import device
from ..digits import load_digits
from .judging import Grade, NotYet, Row, launch

EQUAL, LAST_BIT, SWAPPED = "equal replicas", "one bias off in its last bit", "two weights swapped"
MICRO_BATCHES = 4


def _ask_about_damage(rank: int, world_size: int, attempt: Any) -> dict[str, bool]:
    answers = {}
    for case in (EQUAL, LAST_BIT, SWAPPED):
        torch.manual_seed(0)
        model = nn.Linear(8, 4).to(device())
        with torch.no_grad():
            if rank == world_size - 1 and case == LAST_BIT:
                model.bias[-1] = model.bias[-1].nextafter(model.bias[-1] + 1)
            if rank == world_size - 1 and case == SWAPPED:
                model.weight[0, :2] = model.weight[0, :2].flip(0)
        answers[case] = bool(attempt(model))
    return answers


def replicas_agree(attempt: Any, options: dict[str, Any]) -> Grade:
    results = launch(_ask_about_damage, options, attempt).results
    rows = [(case, [own[case] for own in results], [case == EQUAL] * len(results)) for case in results[0]]
    for case, answers, target in rows:
        if answers != target:
            raise NotYet(f"with {case}, every rank should answer {target[0]}", rows)
    return Grade(True, "it notices a single bit and a swap, and every rank learns the answer", rows)


def _accumulate_once(rank: int, world_size: int, attempt: Any) -> float:
    """How far the attempt's gradient is from the mean over all ranks' batches, relative to its size."""
    torch.manual_seed(0)
    images, labels = load_digits(device())[0][rank : 8 * MICRO_BATCHES * world_size : world_size]
    layer = nn.Linear(64, 10, bias=False).to(device())
    net = nn.Sequential(nn.Flatten(), layer)
    [target] = torch.autograd.grad(F.cross_entropy(net(images), labels), layer.weight)
    dist.all_reduce(target)
    target /= world_size
    attempt(DDP(net), list(zip(images.chunk(MICRO_BATCHES), labels.chunk(MICRO_BATCHES))))
    return 1.0 if layer.weight.grad is None else float((layer.weight.grad - target).norm() / target.norm())


def accumulate(attempt: Any, options: dict[str, Any]) -> Grade:
    run = launch(_accumulate_once, options, attempt)
    reductions = int(((run.calls["rank"] == 0) & (run.calls["op"] == "all_reduce")).sum()) - 1  # less ours
    error = max(run.results)
    rows: list[Row] = [("error of the gradient", f"{error:.1%}", "0.0%"), ("all-reduces", reductions, 1)]
    if not error < 1e-4:
        raise NotYet("the gradient is not the mean over all batches of all ranks", rows)
    if reductions != 1:
        raise NotYet(f"the gradient is right, but it took {reductions} all-reduces where one will do", rows)
    return Grade(True, f"{MICRO_BATCHES} batches, one all-reduce, and the right gradient", rows)
