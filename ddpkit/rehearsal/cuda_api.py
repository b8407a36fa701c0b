"""What `torch.cuda` and `torch.accelerator` say about the pretend GPUs."""

from __future__ import annotations

import collections
import functools
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torch.cuda.nccl

from .devices import gpu_of, gpus, index_of, storage_of
from .patching import Function, constant, for_script, replace, replace_private

NCCL_VERSION = (2, 27, 0)
NO_DEVICE = -1  # torch's index for leaving the current device as it is
KIB, MIB, GIB = 2**10, 2**20, 2**30
# The functions of torch.cuda that do nothing in a rehearsal, and the gauges that read zero.
_DOING_NOTHING = (
    "init",
    "empty_cache",
    "ipc_collect",
    "set_per_process_memory_fraction",
    "set_sync_debug_mode",
    "reset_peak_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_accumulated_memory_stats",
)
_READING_ZERO = (
    "memory_allocated",
    "max_memory_allocated",
    "memory_reserved",
    "max_memory_reserved",
    "memory_cached",
    "max_memory_cached",
    "memory_usage",
    "device_memory_used",
    "utilization",
    "temperature",
    "power_draw",
    "clock_rate",
)
_LEGACY_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


@dataclass(frozen=True)
class Properties:
    """New enough for bfloat16 and TF32, so that scripts take the path they take on today's GPUs."""

    name: str = "ddpkit rehearsal GPU"
    major: int = 8
    minor: int = 0
    total_memory: int = 40 * GIB
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    warp_size: int = 32
    L2_cache_size: int = 40 * MIB
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    uuid: str = "00000000-0000-0000-0000-000000000000"
    gcnArchName: str = name
    pci_bus_id: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0
    clock_rate: int = 1_410_000
    memory_clock_rate: int = 1_215_000
    memory_bus_width: int = 5120
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 48 * KIB
    shared_memory_per_block_optin: int = 163 * KIB
    shared_memory_per_multiprocessor: int = 164 * KIB


def _set_device(device: Any) -> None:
    if device is None or (isinstance(device, int) and device < 0):
        return  # as in torch
    index = index_of(device)
    if index is None:
        raise ValueError(f"Expected a cuda device, but got: {device}")
    gpus.chosen = index


class Device:
    """`torch.cuda.device`. It leaves a CPU device be, since compiled code's outputs report one."""

    def __init__(self, device: Any) -> None:
        self.idx = None if device == NO_DEVICE else index_of(device)

    def __enter__(self) -> None:
        self.prev_idx = gpus.current
        _set_device(self.idx)

    def __exit__(self, *error: object) -> None:
        gpus.chosen = self.prev_idx


class DeviceOf(Device):
    def __init__(self, obj: torch.Tensor) -> None:
        super().__init__(gpu_of(storage_of(obj)))


class _LegacyType(type):
    """`torch.cuda.FloatTensor` and its like."""

    is_cuda = True

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return getattr(torch, cls.__name__)(*args).cuda(device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, getattr(torch, cls.__name__)) and gpu_of(storage_of(instance)) is not None

    @property
    def dtype(cls) -> Any:
        return getattr(torch, cls.__name__).dtype


def _refuse_graph(*args: Any, **kwargs: Any) -> None:
    """A CUDA build would only say that it has no driver."""
    raise RuntimeError("a CUDAGraph needs a real GPU")


def _install_legacy_types() -> None:
    for kind in _LEGACY_TYPES:
        name = f"{kind}Tensor"
        setattr(torch.cuda, name, _LegacyType(name, (), {"__module__": "torch.cuda"}))
    set_type = torch.set_default_tensor_type

    def set_default_tensor_type(t: Any) -> None:
        name = t if isinstance(t, str) else f"{t.__module__}.{t.__name__}"
        set_type(name.replace("torch.cuda.", "torch."))
        torch.set_default_device("cuda" if name.startswith("torch.cuda.") else None)

    replace(torch, set_default_tensor_type=set_default_tensor_type)


def _install_accelerator() -> None:
    """Torch's own code uses this module for any device, the CPU too, so only the script's calls change."""
    answers: dict[str, Function] = {
        "current_accelerator": constant(torch.device("cuda")),
        "current_device_index": torch.cuda.current_device,
        "current_device_idx": torch.cuda.current_device,
        "set_device_index": _set_device,
        "set_device_idx": _set_device,
        "device_index": Device,
        "get_memory_info": torch.cuda.mem_get_info,
        "current_stream": lambda device=None: torch.cuda.current_stream(device),
    }
    shared = [*_DOING_NOTHING, *_READING_ZERO, "memory_stats", "synchronize"]
    answers |= {name: getattr(torch.cuda, name) for name in shared}
    for name, answer in answers.items():
        if hasattr(torch.accelerator, name):
            setattr(torch.accelerator, name, for_script(answer, getattr(torch.accelerator, name)))


def _install_memory(gpu: Properties) -> None:
    answers: dict[str, Function] = {
        "mem_get_info": constant((gpu.total_memory, gpu.total_memory)),
        "memory_stats": lambda device=None: collections.defaultdict(int),
        "memory_summary": constant("no GPU memory is used in a rehearsal"),
    }
    for name in _DOING_NOTHING:
        answers[name] = constant(None)
    for name in _READING_ZERO:
        answers[name] = constant(0)
    also_in_memory = {name: answer for name, answer in answers.items() if hasattr(torch.cuda.memory, name)}
    replace(torch.cuda.memory, **also_in_memory)
    replace(torch.cuda, **answers)


def _install_devices(gpu: Properties) -> None:
    for module in (torch.cuda, torch.accelerator):
        replace(
            module,
            is_available=for_script(constant(True), constant(False)),
            device_count=for_script(lambda: gpus.count, constant(0)),
        )
    replace(
        torch.cuda,
        # The compiler would know a plain function here, and put a real wait into its graph.
        synchronize=functools.partial(constant(None)),
        set_device=_set_device,
        current_device=lambda: gpus.current,
        device=Device,
        device_of=DeviceOf,
        get_device_name=constant(gpu.name),
        get_device_capability=constant((gpu.major, gpu.minor)),
        get_device_properties=constant(gpu),
        get_arch_list=lambda: [f"sm_{gpu.major}{gpu.minor}"],
        is_bf16_supported=constant(True),
        is_tf32_supported=constant(True),
        is_current_stream_capturing=constant(False),
        can_device_access_peer=constant(True),
    )


def _silence_profilers() -> None:
    replace_private("record_memory", constant(None))
    replace_private("dump_memory", constant(None))
    replace(torch.cuda.profiler, start=constant(None), stop=constant(None))
    replace(
        torch.cuda.nvtx,
        range_push=constant(0),
        range_pop=constant(0),
        mark=constant(0),
        range_start=constant(0),
        range_end=constant(None),
    )


def install() -> None:
    gpu = Properties()
    _install_devices(gpu)
    _install_memory(gpu)
    _install_accelerator()  # after those two, whose answers it shares
    _install_legacy_types()
    _silence_profilers()
    replace(torch.cuda.nccl, version=constant(NCCL_VERSION))
    replace(torch.cuda.CUDAGraph, __init__=_refuse_graph)
    # A script may allow only the fused attention kernels, which on the CPU refuse dropout.
    replace_private("allow_unfused_attention", constant(None))
    # A DataLoader that sees no GPU already skips pinning. Only its complaint is out of place.
    warnings.filterwarnings("ignore", message="'pin_memory' argument is set as true")
