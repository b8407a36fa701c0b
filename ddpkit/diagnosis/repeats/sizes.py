"""How far apart two values are. A fingerprint cannot say, so this is only for values at hand."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...records.finding import count
from ...records.values import is_array, is_tensor, tensor_bytes


@dataclass(frozen=True)
class Size:
    elements: int  # that differ
    total: int
    absolute: float  # the largest difference
    ulps: int | None  # the largest, in representable numbers; None for integers

    def __str__(self) -> str:
        ulps = "" if self.ulps is None else f" ({count(self.ulps, 'ulp')})"
        amount = f"{self.absolute:.3g}{ulps}"
        return (
            f"by {amount}"
            if self.total == 1
            else f"in {self.elements:,} of {self.total:,} elements, by up to {amount}"
        )


class Numbers(NamedTuple):
    values: NDArray[Any]  # as float64
    bits: NDArray[Any]  # flat, as integers of the same width
    are_floats: bool


def size_between(a: Any, b: Any, dtype: str | None = None) -> Size | None:
    """`dtype` is what a logged number was before it became a Python float."""
    ours, theirs = _numbers(a, dtype), _numbers(b, dtype)
    if ours is None or theirs is None:
        return None
    if ours.values.shape != theirs.values.shape or ours.bits.dtype != theirs.bits.dtype:
        return None
    differs = ours.bits != theirs.bits
    if not differs.any():
        return None
    with np.errstate(invalid="ignore"):
        absolute = float(np.abs(ours.values.ravel()[differs] - theirs.values.ravel()[differs]).max())
    ulps = None
    if ours.are_floats:
        x, y = _in_order(ours.bits[differs]), _in_order(theirs.bits[differs])
        ulps = int((np.maximum(x, y).view(np.uint64) - np.minimum(x, y).view(np.uint64)).max())
    return Size(int(differs.sum()), differs.size, absolute, ulps)


def _numbers(value: Any, dtype: str | None) -> Numbers | None:
    if is_tensor(value) and not (value.is_complex() or value.is_quantized):
        bits = tensor_bytes(value).view(f"i{value.element_size()}")
        return Numbers(value.detach().to_dense().double().numpy(), bits, value.is_floating_point())
    if not (is_array(value) or isinstance(value, int | float)):
        return None
    array = np.asarray(value, dtype="float32" if dtype == "bfloat16" else dtype)
    if array.dtype.kind not in "fiub" or array.itemsize > np.dtype(np.int64).itemsize:
        return None
    bits = np.ascontiguousarray(array).ravel().view(f"i{array.itemsize}")
    if dtype == "bfloat16":  # which NumPy lacks; it is the upper half of a float32
        bits = (bits >> 16).astype(np.int16)
    return Numbers(array.astype(np.float64), bits, array.dtype.kind == "f")


def _in_order(bits: NDArray[Any]) -> NDArray[np.int64]:
    """Floats' bits, renumbered so that neighbouring floats get neighbouring integers."""
    magnitude = (bits & np.iinfo(bits.dtype).max).astype(np.int64)
    return np.asarray(np.where(bits < 0, -magnitude, magnitude))
