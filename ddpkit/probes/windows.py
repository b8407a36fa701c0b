"""A short way to read an optimizer's parameters, which each step does three times.

Making sure that a tensor's memory can be read takes longer than hashing a small one. So where all are
ordinary CPU tensors of float32, their views are kept, until one of them moves. Others are left to the Round.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from .fingerprint import Round, plain_memory, unobserved


class Window(NamedTuple):
    memory: memoryview
    numbers: np.ndarray


class Windows:
    def __init__(self) -> None:
        self._windows: list[Window] = []
        self._places: list[tuple[int, int, bool]] = []

    def of_each(self, taken: Round, tensors: list[torch.Tensor]) -> Callable[[], list[str]]:
        if not (taken.is_wanted and self._look_at(tensors)):
            return taken.of_each(tensors)
        hashes = [xxhash.xxh3_64_hexdigest(window.memory) for window in self._windows]
        return lambda: hashes

    def non_finite_in(self, taken: Round, tensors: list[torch.Tensor]) -> Callable[[], list[int]]:
        if taken.is_wanted and self._look_at(tensors):
            # Unlike `dot`, it does not warn of an overflow.
            squares = [np.vdot(window.numbers, window.numbers) for window in self._windows]
            if all(map(math.isfinite, squares)):
                return lambda: [0] * len(squares)
        return taken.non_finite_in(tensors)

    def _look_at(self, tensors: list[torch.Tensor]) -> bool:
        """Whether there is a window onto each of them."""
        with unobserved():
            if not self._windows or self._places != _places_of(tensors):
                self._windows = _open(tensors)
                self._places = _places_of(tensors) if self._windows else []
        return bool(self._windows)


def _open(tensors: list[torch.Tensor]) -> list[Window]:
    windows = []
    for tensor in tensors:
        memory = plain_memory(tensor)
        if not memory or tensor.dtype is not torch.float32:
            return []
        windows.append(Window(memory, np.frombuffer(memory, np.float32)))
    return windows


def _places_of(tensors: list[torch.Tensor]) -> list[tuple[int, int, bool]]:
    return [(tensor.data_ptr(), tensor.nbytes, tensor.is_contiguous()) for tensor in tensors]
