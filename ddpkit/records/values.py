"""Ranks' results as JSON plus raw arrays, so that a saved run needs no pickle."""

import math
import pickle
import sys
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
CONTAINERS: dict[str, type] = {"list": list, "tuple": tuple, "dict": dict, "ordered": OrderedDict}
MOST_REPR_CHARACTERS = 500
DEEPEST = 30  # a result that refers to itself has no bottom


@dataclass(frozen=True)
class Unsaved:
    """Stands in a loaded run for a result that the format cannot hold."""

    repr: str
    fingerprint: str


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject


def tensor_bytes(tensor: Any) -> NDArray[np.uint8]:
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg().reshape(-1)
    flat = dense.new_empty(dense.shape).copy_(dense) if dense.stride() != (1,) else dense
    return np.asarray(flat.view(sys.modules["torch"].uint8))


def encode(value: Any, arrays: Arrays, unsaved: list[str], depth: int = 0) -> Any:
    """Return JSON for `value`. Arrays go into `arrays`; the types that were lost go into `unsaved`."""
    if is_array(value) or (is_tensor(value) and not value.is_quantized):
        key = str(len(arrays))
        if is_array(value):
            arrays[key] = np.asarray(value)
            return {"array": key, "scalar": isinstance(value, np.generic)}
        arrays[key] = tensor_bytes(value)
        dtype = str(value.dtype).removeprefix("torch.")
        return {"tensor": key, "dtype": dtype, "shape": list(value.shape), "sparse": value.is_sparse}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple | dict) and depth < DEEPEST:
        name = next(name for name, kind in reversed(CONTAINERS.items()) if isinstance(value, kind))
        items = map(list, value.items()) if isinstance(value, dict) else value
        return {name: [encode(item, arrays, unsaved, depth + 1) for item in items]}
    if not isinstance(value, Unsaved):
        unsaved.append(type(value).__name__)
    stand_in = as_unsaved(value)
    return {"repr": stand_in.repr, "fingerprint": stand_in.fingerprint}


def decode(data: Any, arrays: Any) -> Any:
    if not isinstance(data, dict):
        return data
    if "tensor" in data:
        import torch

        dtype, raw = getattr(torch, data["dtype"]), arrays[data["tensor"]]
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"{data['dtype']} is not a dtype")
        flat = torch.from_numpy(raw).view(dtype) if raw.size else torch.empty(0, dtype=dtype)
        return flat.reshape(data["shape"]).to_sparse() if data["sparse"] else flat.reshape(data["shape"])
    if "array" in data:
        return arrays[data["array"]][()] if data["scalar"] else arrays[data["array"]]
    if "float" in data:
        return float(data["float"])
    if "repr" in data:
        return Unsaved(data["repr"], data["fingerprint"])
    [(name, items)] = data.items()
    return CONTAINERS[name](decode(item, arrays) for item in items)


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors, numbers and other ends of a nested result, each with its path."""
    if isinstance(value, dict | list | tuple) and value and path.count("[") < DEEPEST:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{path}[{key!r}]")
    else:
        yield path, value


def as_unsaved(value: Any) -> Unsaved:
    if isinstance(value, Unsaved):
        return value
    return Unsaved(repr(value)[:MOST_REPR_CHARACTERS], fingerprint(value))


def fingerprint(value: Any, within: tuple[int, ...] = ()) -> str:
    """A hash of what a value holds. Unlike its pickle, it has no memory addresses in it."""
    if isinstance(value, Unsaved):
        return value.fingerprint
    data: Any
    if is_tensor(value):
        plain = value.dequantize() if value.is_quantized else value
        data = value.dtype, tuple(value.shape), xxhash.xxh3_64_hexdigest(tensor_bytes(plain).data)
    elif is_array(value):
        data = value.dtype, value.shape, xxhash.xxh3_64_hexdigest(value.tobytes())
    elif value is None or isinstance(value, bool | int | float | str | bytes):
        data = value
    elif hasattr(value, "__qualname__") or id(value) in within:
        data = getattr(value, "__qualname__", "itself")
    else:
        parts = [fingerprint(part, (*within, id(value))) for part in _parts(value)]
        data = sorted(parts) if isinstance(value, set | frozenset) else parts
    return xxhash.xxh3_64_hexdigest(repr(data).encode())


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    try:
        reduced = value.__reduce_ex__(4)
    except (TypeError, pickle.PicklingError):
        return [type(value)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
