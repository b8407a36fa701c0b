"""How the loss is put together in the first pass of each step: its lines, and what they divide by."""

from typing import Any

import torch

from .. import sites
from ..journal import journal

DIVISIONS = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__"}
PRODUCTS = {"mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__"}
MOST_WRITTEN = 200  # in a step

epsilon = 0.0  # of the coarsest numbers that a gradient has passed through
is_after_backward = False  # in this step
_written = 0
_gradient_lines: set[Any] = set()


def begin_step() -> None:
    global is_after_backward, _written
    is_after_backward, _written = False, 0
    _gradient_lines.clear()


def on_call(name: str, args: Any, result: torch.Tensor) -> None:
    global epsilon
    if result.requires_grad and result.grad_fn is not None and result.is_floating_point():
        epsilon = max(epsilon, torch.finfo(result.dtype).eps)
    if not is_after_backward and result.requires_grad:
        _on_loss(name, args, result)
    elif is_after_backward and result.ndim and not result.requires_grad:
        _on_gradient(name, args)


def _on_loss(name: str, args: Any, result: torch.Tensor) -> None:
    if name in PRODUCTS and len(args) == 2 and not args[0].requires_grad:
        args = args[::-1]
    divisor = _divisor_in(name, args) if result.ndim <= 1 else None
    if divisor is not None:
        dividend = float(args[0].detach().sum())
        if args[0] is result:  # it has been divided already
            dividend *= divisor
        _write(name, divisor=divisor, dividend=dividend)
    elif result.ndim == 0 and result.grad_fn is not None:
        _write(name)


def _on_gradient(name: str, args: Any) -> None:
    """As where the script averages by hand."""
    divisor = _divisor_in(name, args)
    if divisor is not None and (site := sites.here()) not in _gradient_lines:
        _gradient_lines.add(site)
        _write(name, divisor=divisor, of_gradient=True)


def _divisor_in(name: str, args: Any) -> float | None:
    if name not in DIVISIONS | PRODUCTS or len(args) != 2:
        return None
    number = args[1]
    if isinstance(number, torch.Tensor) and number.numel() == 1 and not number.requires_grad:
        number = number.item()
    if not isinstance(number, int | float) or not number:
        return None
    return float(number) if name in DIVISIONS else 1 / number


def _write(name: str, **values: Any) -> None:
    global _written
    _written += 1
    if _written <= MOST_WRITTEN:
        journal.write("loss-op", name=name.strip("_"), site=sites.here(), **values)
