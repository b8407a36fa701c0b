"""Drop-in replacements for ops whose CUDA kernels add with atomics.

Resizing, pooling and padding read several inputs for each output, so their forward kernels repeat
and we keep them. Their backward kernels have each output *push* its gradient to those inputs, in
whatever order the threads arrive. Here each input *pulls* from its outputs, in a fixed order.

Values and gradients are tested against torch's on the CPU. None of this has run on a GPU.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["adaptive_avg_pool2d", "cross_entropy", "interpolate", "pad"]


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """`F.interpolate`, with a backward pass that repeats on CUDA."""

    def resize(x: Tensor) -> Tensor:
        return F.interpolate(x, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)

    if mode in ("nearest", "nearest-exact"):
        return resize(input)  # torch's backward already pulls
    if mode not in ("linear", "bilinear", "trilinear", "bicubic", "area"):
        raise NotImplementedError(f"ddpkit.ops.interpolate does not support mode={mode!r}")

    def axis(dim: int, before: int, after: int) -> _Axis:
        if mode == "area":
            return _Axis("area", before, after)
        scale = scale_factor[dim] if isinstance(scale_factor, Sequence) else scale_factor
        kind = "bicubic" if mode == "bicubic" else "bilinear"
        return _Axis(kind, before, after, None if recompute_scale_factor else scale, align_corners, antialias)

    return _separable(input, resize, input.dim() - 2, axis)


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """`F.adaptive_avg_pool2d`, with a backward pass that repeats on CUDA."""
    size: Any = output_size  # torch takes None for "as it is", though its annotation does not say so
    return _separable(
        input, lambda x: F.adaptive_avg_pool2d(x, size), 2, lambda _, old, new: _Axis("area", old, new)
    )


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`F.pad`, with a backward pass that repeats on CUDA."""
    if mode not in ("reflect", "replicate"):
        return F.pad(input, pad, mode, value)  # constant and circular padding only copy slices

    def axis(dim: int, before: int, after: int) -> _Axis:
        return _Axis(mode, before, after, left=pad[-2 * (dim + 1)])

    return _separable(input, lambda x: F.pad(x, pad, mode, value), len(pad) // 2, axis)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`F.cross_entropy`, with a sum over pixels that repeats on CUDA."""
    if size_average is not None or reduce is not None:
        raise NotImplementedError("size_average and reduce are deprecated in torch: pass reduction")
    loss = functools.partial(
        F.cross_entropy,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    if input.dim() <= 2 or target.shape == input.shape:
        return loss(input, target)  # neither plain rows nor class probabilities reach the 2-D kernel
    expected = (input.shape[0], *input.shape[2:])
    if target.shape != expected:
        raise ValueError(f"expected a target of shape {expected}, got {tuple(target.shape)}")
    # With one row for each pixel, torch takes the 1-D kernel, which sums in a fixed order.
    result = loss(input.movedim(1, -1).flatten(0, -2), target.flatten())
    return result.view(expected) if reduction == "none" else result


@dataclass(frozen=True)
class _Axis:
    """What an op does along one axis: a sparse linear map from `before` values to `after`."""

    kind: str
    before: int
    after: int
    scale: float | None = None
    align_corners: bool | None = None
    antialias: bool = False
    left: int = 0

    def apply(self, rows: Tensor) -> Tensor:
        if self.kind == "area":
            return F.adaptive_avg_pool1d(rows, self.after)
        if self.kind in ("reflect", "replicate"):
            return F.pad(rows, (self.left, self.after - self.before - self.left), self.kind)
        size, scale = ((1, self.after), None) if self.scale is None else (None, (1.0, self.scale))
        images = rows[:, None, None]
        return F.interpolate(images, size, scale, self.kind, self.align_corners, None, self.antialias)[
            :, 0, 0
        ]

    def reach(self) -> int:
        """No output reads two inputs that are this far apart."""
        if self.kind in ("reflect", "replicate"):
            return 1
        shrink = math.ceil(self.before / max(self.after - 1, 1))
        if self.kind == "area":
            return min(self.before, shrink + 2)
        return min(self.before, 4 * shrink + 2 if self.antialias else 4)


@functools.lru_cache(maxsize=256)
def _readers(axis: _Axis, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """For each input, the outputs that read it and their weights. Index `axis.after` fills short rows."""
    with torch.device("cpu"):
        # Ask torch's forward op instead of restating its rules. An output sees at most one tooth of a
        # comb: ones give that tooth's weight, and positions tell which tooth it was.
        positions = torch.arange(axis.before)
        combs = (positions % axis.reach() == torch.arange(axis.reach())[:, None]).double()
        weights, moments = axis.apply(combs), axis.apply(combs * positions)
        comb, output = (weights.abs() > 1e-13).nonzero(as_tuple=True)
        weight = weights[comb, output]
        source, order = (moments[comb, output] / weight).round().long().sort(stable=True)

        slot = torch.arange(len(source)) - torch.searchsorted(source, source)
        index = torch.full((axis.before, int(slot.max()) + 1), axis.after)
        table = torch.zeros(index.shape, dtype=torch.float64)
        index[source, slot], table[source, slot] = output[order], weight[order]
    return index.to(device), table.to(device, dtype)


class _Forward(torch.autograd.Function):
    """Torch's own op. It is linear, so its derivative is its transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, op: Callable[[Tensor], Tensor], dims: int, axis: _MakeAxis) -> Tensor:
        result = op(x)
        sizes = enumerate(zip(x.shape[-dims:], result.shape[-dims:]))
        ctx.op, ctx.axes = op, [axis(dim, before, after) for dim, (before, after) in sizes]
        return result if result._base is None else result.clone()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        transpose: Callable[..., Tensor] = _Transpose.apply
        return transpose(grad, ctx.op, ctx.axes), None, None, None


class _Transpose(torch.autograd.Function):
    """A function of its own so that second derivatives, as in a gradient penalty, repeat too."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, op: Callable[[Tensor], Tensor], axes: list[_Axis]) -> Tensor:
        ctx.op, ctx.axes = op, axes
        if grad.numel() == 0:
            return grad.new_zeros(*grad.shape[: -len(axes)], *(axis.before for axis in axes))
        total = grad.to(torch.promote_types(grad.dtype, torch.float32))
        for dim, axis in enumerate(axes, start=-len(axes)):
            index, weights = _readers(axis, total.device, total.dtype)
            # Short rows read an added zero: a zero weight alone would turn an infinity into NaN.
            pulled = F.pad(total.movedim(dim, -1), (0, 1))[..., index]
            total = (pulled * weights).sum(-1).movedim(-1, dim)
        return total.to(grad.dtype).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _separable(grad, ctx.op, len(ctx.axes), lambda dim, *_: ctx.axes[dim]), None, None


_MakeAxis = Callable[[int, int, int], _Axis]


def _separable(x: Tensor, op: Callable[[Tensor], Tensor], dims: int, axis: _MakeAxis) -> Tensor:
    """Run `op`, which acts on each of the last `dims` axes by itself, as `axis(dim, before, after)` says."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return op(x)
    apply: Callable[..., Tensor] = _Forward.apply
    if torch.compiler.is_compiling():
        apply = torch.compiler.disable(apply)  # the compiler would be free to bring atomics back
    return apply(x, op, dims, axis)
