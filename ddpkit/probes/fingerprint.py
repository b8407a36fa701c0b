"""Fingerprints of tensors: equal bits in equal order, and nothing else, give equal fingerprints."""

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import xxhash

from ..records.events import HASH_WIDTH
from .internals import local_shard, private

NOTHING = "-" * HASH_WIDTH  # no tensor, or one whose bits are out of reach
CHUNK = 1 << 21  # elements summed at a time on a GPU, which bounds the scratch memory
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# SplitMix64's constants, as the signed integers that torch computes with
GOLDEN, MIX_1, MIX_2 = (n - (1 << 64) for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide our own tensor work from dispatch modes, the user's and ours."""
    with private("no_dispatch")(), private("no_torch_function")():
        yield


def fingerprints(tensors: Iterable[torch.Tensor | None]) -> list[str]:
    """From a GPU, only one integer for each tensor comes to the host."""
    with unobserved():
        hashes = [plain_hash(tensor) or _fingerprint(tensor) for tensor in tensors]
        for device in {value.device for value in hashes if not isinstance(value, str)}:
            sums = {i: v for i, v in enumerate(hashes) if not isinstance(v, str) and v.device == device}
            for index, total in zip(sums, torch.stack(list(sums.values())).tolist()):
                hashes[index] = f"{total % (1 << 64):016x}"
    return list(map(str, hashes))


def fingerprint_of(value: Any) -> str:
    """One fingerprint for the tensors, arrays, numbers and text in a nested value."""
    parts = leaves(value)
    tensors = fingerprints(part for part in parts if isinstance(part, torch.Tensor))
    plain = [part.tobytes() if is_plain_array(part) else part for part in parts]
    return text_hash([tensors, [part for part in plain if isinstance(part, int | float | str | bytes)]])


def text_hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode(errors="replace"))


def is_plain_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject


def leaves(value: Any, depth: int = 6) -> list[Any]:
    """The ends of a batch, whether it is made of containers or of the user's own class."""
    if isinstance(value, torch.Tensor | str | bytes | int | float | type) or depth == 0:
        return [value]
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
    elif hasattr(value, "__dict__") and not callable(value):
        parts = vars(value).values()
    else:
        return [value]
    return [leaf for part in parts for leaf in leaves(part, depth - 1)]


def memory_of(tensor: torch.Tensor) -> memoryview:
    """A contiguous CPU tensor's bytes. `.numpy()` would stop its storage from ever being resized."""
    return _window(tensor.data_ptr(), tensor.nbytes)


@lru_cache(maxsize=4096)
def _window(address: int, size: int) -> memoryview:
    """It owns nothing, so it shows whatever lies there now. Making one takes longer than hashing a bias."""
    return memoryview((ctypes.c_char * size).from_address(address))


def plain_hash(tensor: Any, any_order: bool = False) -> str:
    """The short way, for an ordinary CPU tensor; empty for any other.

    With `any_order`, a transposed tensor is read as it lies in memory, which spares a copy.
    """
    if type(tensor) not in PLAIN_TYPES or not tensor.is_cpu:
        return ""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return ""
    size = tensor.nbytes
    dense = tensor.is_contiguous() or (any_order and _fills_its_span(tensor))
    address = _address(tensor) if size and dense else 0
    return xxhash.xxh3_64_hexdigest(_window(address, size)) if address else ""


def _fills_its_span(tensor: torch.Tensor) -> bool:
    expected = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape)):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True


def _fingerprint(tensor: torch.Tensor | None) -> str | torch.Tensor:
    if tensor is not None and hasattr(tensor, "to_local"):
        tensor = local_shard(tensor)
    if tensor is None or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return NOTHING
    if tensor.layout != torch.strided:
        sparse = (tensor.to_dense() if tensor.is_mkldnn else tensor).detach().to_sparse().coalesce()
        return text_hash(fingerprints([sparse.indices(), sparse.values()]))
    if tensor.numel() == 0:
        return text_hash(tensor.shape)
    if not _address(tensor):
        return NOTHING
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return xxhash.xxh3_64_hexdigest(memory_of(tensor)) if tensor.is_cpu else mixed_sum(tensor.detach())


def _address(tensor: torch.Tensor) -> int:
    """0 where there is no memory: wrapper subclasses have none, and FSDP frees a parameter's between uses."""
    try:
        if tensor.storage_offset() and not tensor.untyped_storage().nbytes():
            return 0  # data_ptr() would be just the offset
        return tensor.data_ptr()
    except RuntimeError:
        return 0


def mixed_sum(tensor: torch.Tensor) -> torch.Tensor:
    """Sum each element's bits, scrambled with its position. Integer sums do not depend on order."""
    flat = tensor.as_strided((tensor.numel(),), (1,))
    words = flat.view(WORDS[min(tensor.element_size(), 8)])
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for start in range(0, len(words), CHUNK):
        chunk = words[start : start + CHUNK]
        mixed = torch.arange(start + 1, start + 1 + len(chunk), device=tensor.device).mul_(GOLDEN).add_(chunk)
        for shift, factor in ((30, MIX_1), (27, MIX_2), (31, 1)):
            unsigned_shift = (mixed >> shift).bitwise_and_((1 << (64 - shift)) - 1)
            mixed.bitwise_xor_(unsigned_shift).mul_(factor)
        total += mixed.sum()
    return total
