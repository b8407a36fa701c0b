"""The checks of lesson 05."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from ...records.kinds import GPU_NONDETERMINISTIC_OP
from .judging import Grade, NotYet, Row, check, close, launch

ORDERS = 20
ONE_RANK = {"world_size": 1, "device": "cpu"}


def _in_many_orders(attempt: Any, values: torch.Tensor, generator: torch.Generator) -> list[float]:
    return [float(attempt(values[torch.randperm(len(values), generator=generator)])) for _ in range(ORDERS)]


def steady_sum(attempt: Any, options: dict[str, Any]) -> Grade:
    generator = torch.Generator().manual_seed(0)
    # Sizes that span twelve powers of ten, so that even float64 has to round.
    values = torch.randn(10_000, generator=generator) * 10 ** (
        12 * torch.rand(10_000, generator=generator) - 9
    )
    # Huge terms that cancel leave float64's rounding where rounding the result again cannot hide it.
    huge = 1e15 * torch.randn(100, generator=generator)
    cancelling = torch.cat([values, huge, -huge / 2, -huge / 2])
    sums = _in_many_orders(attempt, values, generator)
    results = max(len(set(sums)), len(set(_in_many_orders(attempt, cancelling, generator))))
    target = math.fsum(values.tolist())
    rows: list[Row] = [("the sum", sums[0], target), (f"results in {ORDERS} orders", results, 1)]
    if not close(sums[0] / 10, target / 10):
        raise NotYet("that is not the sum of the values", rows)
    if results > 1:
        raise NotYet("the result still depends on the order of the values", rows)
    return Grade(True, f"the same bits in all {ORDERS} orders", rows)


def _reference(coarse: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    logits = F.interpolate(F.avg_pool2d(coarse, 2), size=labels.shape[1:], mode="bicubic")
    return F.cross_entropy(logits, labels)


def _loss_and_gradient(rank: int, world_size: int, loss_of: Any) -> tuple[float, torch.Tensor]:
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    coarse = torch.randn(2, 3, 8, 8, requires_grad=True)
    loss = loss_of(coarse, torch.randint(3, (2, 16, 16)))
    return loss.item(), torch.autograd.grad(loss, coarse)[0]


def pixel_loss(attempt: Any, options: dict[str, Any]) -> Grade:
    loss, gradient = launch(_loss_and_gradient, options | ONE_RANK, attempt).results[0]
    target, target_gradient = launch(_loss_and_gradient, options | ONE_RANK, _reference).results[0]
    report = check(_loss_and_gradient, {**options, **ONE_RANK, "args": (attempt,)}, repeats=1)
    risks = list(filter(GPU_NONDETERMINISTIC_OP.includes, report.findings))
    rows: list[Row] = [("the loss", loss, target), ("ops predicted to raise on CUDA", len(risks), 0)]
    if not close(loss, target) or not torch.allclose(gradient, target_gradient, atol=1e-6):
        raise NotYet("the loss or its gradient is no longer the original's", rows)
    if risks:
        raise NotYet("with the deterministic flag on, this is predicted to raise on CUDA", rows, risks)
    return Grade(True, "the same loss and gradient, and no op that is predicted to raise on CUDA", rows)
