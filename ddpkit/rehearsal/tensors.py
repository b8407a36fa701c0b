"""Run tensor calls that name a GPU on the CPU, and follow which tensors would be on one."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..probes.internals import default_device, private
from ..probes.patching import uncompiled
from . import amp, draws
from .devices import CPU, DISGUISED, gpu_of, gpus, index_of, mark, names_gpu, storage_of
from .patching import Function, caller, is_script, replace, replace_private

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_TENSOR: Any = Tensor  # its attributes arrive as their descriptors' `__get__`
_WHERE: dict[Any, Function] = {
    _TENSOR.device.__get__: lambda index: torch.device("cuda", index),
    _TENSOR.is_cuda.__get__: lambda index: True,
    _TENSOR.is_cpu.__get__: lambda index: False,
    _TENSOR.get_device: lambda index: index,
}
_PARSE_TO = private("parse_to")
_MOVES = ("to", "cuda", "cpu", "type", "type_as")


class OnCpu(TorchFunctionMode):
    """Sees every torch call of its thread before torch parses the arguments."""

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = dict(kwargs) if kwargs else {}
        if torch.compiler.is_compiling():
            return _traced(func, args, kwargs)
        name = getattr(func, "__name__", "")
        if name in ("__get__", "get_device") and func in _WHERE:
            index = gpu_of(storage_of(args[0]))
            if index is not None and is_script(caller()):
                return _WHERE[func](index)
            return DISGUISED if index is not None and func == _TENSOR.device.__get__ else func(*args)
        if func is torch.device or func is _PARSE_TO:
            return _describe(func, args, kwargs)
        if name in _MOVES and args and isinstance(args[0], Tensor):
            return _move(name, func, args, kwargs)
        if name == "pin_memory":
            return args[0].clone()
        return _compute(name, func, args, kwargs)


def _describe(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """A call that only builds a `torch.device`. A bare index would have torch look for an accelerator."""

    def spell(device: Any) -> object:
        return torch.device("cuda", int(device)) if isinstance(device, Integral) else device

    if args:
        args = (spell(args[0]), *args[1:])
    if "device" in kwargs:
        kwargs["device"] = spell(kwargs["device"])
    result = func(*args, **kwargs)
    if any(value is DISGUISED for value in (*args, *kwargs.values())):
        return DISGUISED if func is torch.device else (DISGUISED, *result[1:])
    return result


def _move(name: str, func: Function, args: Args, kwargs: Kwargs) -> Any:
    tensor, rest = args[0], args[1:]
    before = gpu_of(storage_of(tensor))
    key = next((key for key in ("device", "other", "tensor", "dtype") if kwargs.get(key) is not None), None)
    target = rest[0] if rest else kwargs.get(key or "")

    if name == "cuda":
        after = index_of("cuda" if target is None else target)
        if after is None:
            return func(*args, **kwargs)  # torch's own error
        result = tensor.to(CPU, memory_format=kwargs.get("memory_format", torch.preserve_format))
    elif name == "type" and target is not None and not isinstance(target, torch.dtype):
        spelt = target if isinstance(target, str) else f"{target.__module__}.{target.__name__}"
        after = gpus.current if spelt.startswith("torch.cuda.") else None
        result = tensor.type(spelt.replace("torch.cuda.", "torch."))
    else:
        if isinstance(target, Tensor):
            after = gpu_of(storage_of(target))
        elif name == "cpu" or not (target is None or isinstance(target, torch.dtype)):
            after = index_of(target)
        else:
            after = before
        result = _traced(func, args, kwargs)

    if not isinstance(result, Tensor):
        return result
    if result is tensor and after != before and not torch.nn.parameter.is_lazy(tensor):
        result = tensor.clone()  # as on a GPU, writing to the copy leaves the original alone
    if after is not None:
        mark(storage_of(result), after)
    return result


def _compute(name: str, func: Function, args: Args, kwargs: Kwargs) -> Any:
    inputs = _storages((*args, *kwargs.values()))
    device = kwargs.get("device")
    if device is None and _default_device() is not None and func in private("constructors")():
        device = _default_device()  # its mode lies under ours, and would add the device too late
    if device is None:
        index = next((index for index in map(gpu_of, inputs) if index is not None), None)
    else:
        index = index_of(device)
        kwargs["device"] = device if index is None else CPU
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    if index is None:
        return func(*args, **kwargs)

    if name in amp.FULL_PRECISION:
        args = amp.widen(args, kwargs)
    if name in draws.DRAWING:
        with draws.FromCudaGenerator():
            result = func(*args, **kwargs)
    else:
        result = func(*args, **kwargs)
    if device is not None and name in ("as_tensor", "asarray") and gpu_of(storage_of(result)) is None:
        result = result.clone()  # it may share memory with a CPU tensor or an array
    for storage in _storages((result,)):
        # An input that comes back, as from `on_cpu.copy_(on_gpu)`, stays where it was.
        if not any(storage is other for other in inputs):
            mark(storage, index)
    return result


def _traced(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Only rename the device. This is all that the compiler can follow without breaking its graph."""
    if func is Tensor.cuda or func is Tensor.pin_memory:
        return args[0]
    if func is Tensor.to and len(args) > 1 and names_gpu(args[1]):
        args = (args[0], "cpu", *args[2:])
    if names_gpu(kwargs.get("device")):
        kwargs = {**kwargs, "device": "cpu"}
    return func(*args, **kwargs)


def _storages(values: Iterable[object]) -> list[torch.UntypedStorage | None]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(storage_of(value))
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Tensor | list | tuple):
            found += _storages(value)
    return found


def _default_device() -> torch.device | None:
    device = default_device()
    return device if device is not None and names_gpu(device) else None


def _within(function: Function) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(mode, OnCpu) for mode in private("function_modes")()):
            return function(*args, **kwargs)
        with OnCpu():
            return function(*args, **kwargs)

    return run


def _load(storage: Any, location: str) -> Any:
    """`torch.load` asks this for every storage, after it has applied `map_location`."""
    if not names_gpu(location):
        return None
    # A checkpoint may come from a machine with more GPUs than the rehearsal has.
    index = torch.device(location).index
    mark(storage, gpus.current if index is None else index)
    return storage


def _storage_to_gpu(storage: torch.UntypedStorage, device: Any = None, non_blocking: bool = False) -> Any:
    return _load(storage, f"cuda:{index_of('cuda' if device is None else device)}")


def _show_us_constructors(dynamo: Any) -> None:
    """In torch 2.9 the compiler takes most constructors, such as `arange`, past a mode."""
    private("overridable_in_compiler")().update(private("constructors")())


def install() -> None:
    if torch.__version__ < "2.13":
        wrapt.register_post_import_hook(_show_us_constructors, "torch._dynamo")
    torch.serialization.register_package(9, lambda storage: None, _load)
    replace(torch.UntypedStorage, cuda=_storage_to_gpu)
    # A mode belongs to one thread, and is off inside the calls that it handles. `backward()` is such
    # a call, and runs the user's hooks, custom functions and checkpointed blocks.
    thread: Any = threading.Thread
    replace(thread, _bootstrap_inner=_within(thread._bootstrap_inner))
    replace_private("run_backward", _within(private("run_backward")))
    uncompiled(OnCpu.__torch_function__)  # or, after a graph break, it is taken for the user's code
    OnCpu().__enter__()  # type: ignore[no-untyped-call]
