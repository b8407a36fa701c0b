"""The checks of lesson 04. One rank is enough, and keeps the compiler's state out of the kernel."""

from typing import Any

import torch
from torch import nn

from .judging import Grade, NotYet, Row, close, launch

ONE_RANK = {"world_size": 1, "device": "cpu"}


class _Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, x: torch.Tensor) -> Any:
        return self.second(self.first(x).relu())


def _compile_with_hook(rank: int, world_size: int, attempt: Any) -> tuple[Any, float, bool]:
    torch.manual_seed(0)
    net, x = _Net(), torch.randn(4, 8)
    target = net.first(x).abs().max().item()
    record: dict[str, Any] = {"peak": None}
    net.first.register_forward_hook(lambda module, inputs, output: attempt(record, output))
    torch.compile(net, backend="eager")(x)
    peak = record["peak"]
    if isinstance(peak, torch.Tensor):
        return peak.tolist(), target, peak.requires_grad
    return peak, target, False


def record_peak(attempt: Any, options: dict[str, Any]) -> Grade:
    run = launch(_compile_with_hook, ONE_RANK, attempt)
    peak, target, attached = run.results[0]
    rows: list[Row] = [('`record["peak"]`', peak, target), ("graphs", len(run.graphs), 1)]
    if not close(peak, target):
        raise NotYet("the record does not hold the largest absolute activation", rows)
    if len(run.graphs) != 1:
        raise NotYet(f"the hook breaks the model into {len(run.graphs)} graphs", rows)
    if attached:
        raise NotYet("the stored tensor still needs a gradient, which keeps its autograd graph alive", rows)
    return Grade(True, "the peak is recorded and the model stays one graph", rows)


def _peek_twice(rank: int, world_size: int, attempt: Any) -> dict[str, bool]:
    torch.manual_seed(0)
    activations, before = torch.arange(5000.0, 6000.0).reshape(10, 100), torch.get_rng_state()
    sampler = attempt()
    first, second = sampler(activations), sampler(activations)
    return {
        "returns 8 of the activations": first.numel() == 8 and bool(torch.isin(first, activations).all()),
        "picks others at the next call": not torch.equal(first, second),
        "leaves the global generator alone": torch.equal(before, torch.get_rng_state()),
    }


def peek(attempt: Any, options: dict[str, Any]) -> Grade:
    facts = launch(_peek_twice, ONE_RANK, attempt).results[0]
    rows = [(fact, "yes" if holds else "no", "yes") for fact, holds in facts.items()]
    if unmet := [fact for fact, holds in facts.items() if not holds]:
        raise NotYet(f"we want a sampler that also {unmet[0]}", rows)
    return Grade(True, "it samples at random, and dropout will never know", rows)
