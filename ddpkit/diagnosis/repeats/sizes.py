"""How far apart two values are. A fingerprint cannot say, so this is only for values at hand."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...records.values import is_array, is_tensor, tensor_bytes


@dataclass(frozen=True)
class Size:
    elements: int  # that differ
    total: int
    absolute: float  # the largest difference
    ulps: int | None  # the largest, in representable numbers; None for integers

    def __str__(self) -> str:
        ulps = "" if self.ulps is None else f" ({self.ulps:,} ulp{'s' * (self.ulps != 1)})"
        amount = f"{self.absolute:.3g}{ulps}"
        return (
            f"by {amount}"
            if self.total == 1
            else f"in {self.elements:,} of {self.total:,} elements, by up to {amount}"
        )


def size_between(a: Any, b: Any, dtype: str | None = None) -> Size | None:
    """`dtype` is what a logged number was before it became a Python float."""
    ours, theirs = _numbers(a, dtype), _numbers(b, dtype)
    if ours is None or theirs is None or ours[0].shape != theirs[0].shape or ours[1].dtype != theirs[1].dtype:
        return None
    differs = ours[1] != theirs[1]
    if not differs.any():
        return None
    with np.errstate(invalid="ignore"):
        absolute = float(np.abs(ours[0].ravel()[differs] - theirs[0].ravel()[differs]).max())
    ulps = None
    if ours[2]:
        x, y = _in_order(ours[1][differs]), _in_order(theirs[1][differs])
        ulps = int((np.maximum(x, y).view(np.uint64) - np.minimum(x, y).view(np.uint64)).max())
    return Size(int(differs.sum()), differs.size, absolute, ulps)


def _numbers(value: Any, dtype: str | None) -> tuple[NDArray[Any], NDArray[Any], bool] | None:
    """The values as float64, their bits as integers, and whether they are floating point."""
    if is_tensor(value) and not (value.is_complex() or value.is_quantized):
        bits = tensor_bytes(value).view(f"i{value.element_size()}")
        return value.detach().to_dense().double().numpy(), bits, value.is_floating_point()
    if not (is_array(value) or isinstance(value, int | float)):
        return None
    array = np.asarray(value, dtype=dtype.replace("bfloat16", "float32") if dtype else None)
    if array.dtype.kind not in "fiub" or array.itemsize > 8:
        return None
    bits = np.ascontiguousarray(array).ravel().view(f"i{array.itemsize}")
    return (
        array.astype(np.float64),
        (bits >> 16).astype(np.int16) if dtype == "bfloat16" else bits,
        array.dtype.kind == "f",
    )


def _in_order(bits: NDArray[Any]) -> NDArray[np.int64]:
    """Floats' bits, renumbered so that neighbouring floats get neighbouring integers."""
    magnitude = (bits & np.iinfo(bits.dtype).max).astype(np.int64)
    return np.asarray(np.where(bits < 0, -magnitude, magnitude))
