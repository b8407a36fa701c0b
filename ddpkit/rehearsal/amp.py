"""Mixed precision: CUDA's autocast and GradScaler become the CPU's, at the precision that was asked for."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .devices import names_gpu
from .patching import Function, edit_arguments, replace

# CUDA's autocast runs these in float32 and the CPU's does not. In float16 they would overflow here only.
FULL_PRECISION = frozenset(
    name
    for names in (
        "softmax log_softmax softmin softplus layer_norm group_norm normalize norm cosine_similarity",
        "sum cumsum cumprod logsumexp exp expm1 log log2 log10 log1p pow __pow__ rsqrt reciprocal",
    )
    for name in names.split()
)


def widen(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    if not torch.is_autocast_enabled("cpu") or kwargs.get("dtype") or kwargs.get("out") is not None:
        return args
    half = (torch.float16, torch.bfloat16)
    return tuple(a.float() if isinstance(a, Tensor) and a.dtype in half else a for a in args)


def _autocast_on_cpu(init: Function) -> Function:
    # Spelt out, where `edit_arguments` would do, because this runs for every step and the compiler traces it.
    @functools.wraps(init)
    def __init__(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if isinstance(device_type, str) and names_gpu(device_type):
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        init(self, device_type, dtype, *args, **kwargs)

    return __init__


def _scaler_on_cpu(arguments: dict[str, Any]) -> None:
    if names_gpu(arguments.get("device", "cuda")):
        arguments["device"] = "cpu"


def _decorator_on_cpu(arguments: dict[str, Any]) -> None:
    if arguments["device_type"] == "cuda":
        arguments["device_type"] = "cpu"


def install() -> None:
    autocast, scaler = torch.amp.autocast_mode.autocast, torch.amp.grad_scaler.GradScaler
    replace(autocast, __init__=_autocast_on_cpu(autocast.__init__))
    replace(scaler, __init__=edit_arguments(scaler.__init__, _scaler_on_cpu))
    for name in ("custom_fwd", "custom_bwd"):
        setattr(torch.amp, name, edit_arguments(getattr(torch.amp, name), _decorator_on_cpu))
