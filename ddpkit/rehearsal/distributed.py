"""NCCL becomes Gloo, and the arguments that tie a group or a model to a GPU are dropped."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from ..probes.internals import private
from .devices import gpus, index_of, names_gpu
from .patching import Function, constant, edit_arguments, for_script, replace, replace_private

_asked_for: dict[str, str] = {}  # the backend that the script believes a group to have, by the group's name


def _remembering_backend(create: Function) -> Function:
    """`create` is init_process_group or new_group."""

    @functools.wraps(create)
    def remembering(*args: Any, **kwargs: Any) -> Any:
        asked = inspect.signature(create).bind(*args, **kwargs).arguments.get("backend")
        is_first = not dist.is_initialized()
        group = create(*args, **kwargs)
        if is_first:
            _asked_for.clear()
            group, asked = dist.group.WORLD, asked or "nccl"
        if asked and isinstance(group, dist.ProcessGroup):
            _asked_for[group.group_name] = str(asked).lower()
        return group

    return remembering


def _as_asked_for(get_backend: Function) -> Function:
    """A group that names no backend has the default group's."""

    def answer(group: Any = None) -> Any:
        actual = get_backend(group)  # it raises for a group that does not exist
        names = [known.group_name for known in (group, dist.group.WORLD) if known is not None]
        return next((_asked_for[name] for name in names if name in _asked_for), actual)

    return functools.wraps(get_backend)(for_script(answer, get_backend))


def _use_gloo(arguments: dict[str, Any]) -> None:
    if "nccl" in str(arguments.get("backend")).lower() or "cuda:" in str(arguments.get("backend")):
        arguments["backend"] = "gloo"
    for name in ("pg_options", "device_id"):
        if name in arguments:
            arguments[name] = None


def _default_to_gloo(arguments: dict[str, Any]) -> None:
    arguments["backend"] = arguments.get("backend") or "gloo"  # a CUDA build of torch would pick NCCL
    _use_gloo(arguments)


def _one_group_per_machine(arguments: dict[str, Any]) -> None:
    arguments["group_size"] = arguments.get("group_size") or gpus.count


def _drop_devices(arguments: dict[str, Any]) -> None:
    for name in ("device_ids", "output_device"):
        if name in arguments:
            arguments[name] = None


def _mesh_on_cpu(arguments: dict[str, Any]) -> None:
    if names_gpu(arguments["device_type"]):
        arguments["device_type"] = "cpu"


def _ddp_on_cpu(init: Function) -> Function:
    without_devices = edit_arguments(init, _drop_devices)

    @functools.wraps(init)
    def __init__(self: Any, module: Any, device_ids: Any = None, *args: Any, **kwargs: Any) -> None:
        without_devices(self, module, device_ids, *args, **kwargs)
        self._rehearsed_gpu = index_of(device_ids[0]) if device_ids else None

    return __init__


def _moving_inputs(pre_forward: Function) -> Function:
    """Given `device_ids`, DDP moves the inputs to that GPU."""

    @functools.wraps(pre_forward)
    def _pre_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = pre_forward(self, *args, **kwargs)
        if getattr(self, "_rehearsed_gpu", None) is None or torch.compiler.is_compiling():
            return inputs
        return private("map_leaves")(torch.Tensor, lambda tensor: tensor.to(self._rehearsed_gpu), inputs)

    return _pre_forward


def install() -> None:
    edits = {
        "init_process_group": _default_to_gloo,
        "new_group": _use_gloo,
        "new_subgroups": _one_group_per_machine,
        "barrier": _drop_devices,
    }
    for name, edit in edits.items():
        function = edit_arguments(getattr(dist, name), edit)
        if name in ("init_process_group", "new_group"):
            function = _remembering_backend(function)
        for module in (dist, distributed_c10d, device_mesh):
            if hasattr(module, name):
                setattr(module, name, function)
    for module in (dist, distributed_c10d):
        replace(module, get_backend=_as_asked_for(module.get_backend))
    replace(dist, is_nccl_available=for_script(constant(True), constant(False)))
    replace(device_mesh.DeviceMesh, __init__=edit_arguments(device_mesh.DeviceMesh.__init__, _mesh_on_cpu))
    replace(DistributedDataParallel, __init__=_ddp_on_cpu(DistributedDataParallel.__init__))
    replace_private("before_ddp_forward", _moving_inputs(private("before_ddp_forward")))
