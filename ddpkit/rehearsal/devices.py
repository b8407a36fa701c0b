"""The pretend GPUs, the ways to name one, and which tensors are on one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..probes.internals import private

CPU = torch.device("cpu")

# What torch's own code gets from `x.device`. It equals the CPU, as torch needs, but is known by its
# identity when it comes back, as in the `torch.rand(..., device=x.device)` of a distribution.
DISGUISED = torch.device("cpu")

_MARK = "_ddpkit_gpu"


@dataclass
class _Gpus:
    count: int = 0
    current: int = 0


gpus = _Gpus()


def names_gpu(device: object) -> bool:
    if isinstance(device, str):
        return device == "cuda" or device.startswith("cuda:")
    if isinstance(device, torch.device):
        return device.type == "cuda"
    # A tuple, since torch 2.9 cannot compile a union of types.
    return isinstance(device, (int, np.integer)) and not isinstance(device, bool)


def index_of(device: Any) -> int | None:
    """The GPU that `device` names, or None if it names none."""
    if device is DISGUISED:
        return gpus.current
    if not names_gpu(device):
        return None
    index = torch.device(device).index if isinstance(device, str | torch.device) else int(device)
    if index is None:
        return gpus.current
    if not 0 <= index < gpus.count:
        raise RuntimeError(f"invalid device ordinal: cuda:{index} in a rehearsal with {gpus.count} GPU(s)")
    return index


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The mark lives on the storage, so views, `.data` and a Parameter share it as they share a device."""
    try:
        with private("no_torch_function")():
            return tensor.untyped_storage()
    except RuntimeError:  # sparse tensors and those inside vmap have none
        return None


def gpu_of(storage: torch.UntypedStorage | None) -> int | None:
    return getattr(storage, _MARK, None)


def mark(storage: torch.UntypedStorage | None, index: int) -> None:
    if storage is not None:
        setattr(storage, _MARK, index)
