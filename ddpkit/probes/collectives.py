"""Every collective, send and receive, seen in the dispatcher, where DDP's own C++ calls pass too."""

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from . import groups, loops, models, sites
from .internals import arguments_of, private, reduce_op_of
from .journal import journal
from .lifecycle import summarize
from .patching import Observation, observe, uncompiled

# c10d op -> its public name, the argument that the user thinks of, and the one whose sizes must agree
OPS = {
    "allreduce_": ("all_reduce", 0, 0),
    "allreduce_coalesced_": ("all_reduce_coalesced", 0, 0),
    "broadcast_": ("broadcast", 0, 0),
    "reduce_": ("reduce", 0, 0),
    "allgather_": ("all_gather", 1, 0),
    "_allgather_base_": ("all_gather_into_tensor", 1, 0),
    "allgather_coalesced_": ("all_gather_coalesced", 1, 0),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor", 1, 0),
    "gather_": ("gather", 1, 1),
    "scatter_": ("scatter", 0, 0),
    "reduce_scatter_": ("reduce_scatter", 0, 1),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", 1, 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor", 1, 1),
    "alltoall_": ("all_to_all", 1, 0),
    "alltoall_base_": ("all_to_all_single", 1, 0),
    "barrier": ("barrier", None, None),
    "monitored_barrier_": ("monitored_barrier", None, None),
    "send": ("send", 0, 0),
    "recv_": ("recv", 0, 0),
    "recv_any_source_": ("recv", 0, 0),
}
# a library function on the stack -> on whose behalf the call is made
ORIGINS = {
    "notify_join_context": "join",
    "main_hook": "join",
    "post_hook": "join",
    "_get_num_nonjoined_procs": "join",
    "_pre_forward": "forward",
    "_post_forward": "forward",
    "_verify_param_shape_across_processes": "setup",
    "_sync_module_states": "setup",
}
REDUCE_OPS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}

_libraries: list[torch.library.Library] = []  # kernels last as long as their library
_handles: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_newest_handle: list[Any] = []  # held until the caller has it, so that both get one Python object
_in_backward: list[int] = []


def install() -> None:
    library = torch.library.Library("c10d", "IMPL")
    _libraries.append(library)
    for name in OPS:
        library.impl(name, _kernel(name), "BackendSelect", with_keyset=True)
    observe(dist.Work, "wait", _on_wait)


def _kernel(name: str) -> Callable[..., Any]:
    op = getattr(torch.ops.c10d, name).default
    schema = arguments_of(op)
    names = [argument.name for argument in schema]
    defaults = tuple(argument.default_value for argument in schema)
    onward = private("keys_after")(private("BackendSelect"))

    @uncompiled
    def kernel(keys: Any, *args: Any) -> Any:
        place = None
        try:
            place = _note(name, args, dict(zip(names, args + defaults[len(args) :])))
        except Exception as failure:
            journal.skipped(f"a call of {OPS[name][0]} could not be recorded: {failure!r}")
        result = op.redispatch(keys & onward, *args)
        if place is not None and result is not None:
            _keep_handle(result[-1] if isinstance(result, tuple) else result, place)
        return result

    return kernel


def _note(name: str, args: Any, given: dict[str, Any]) -> int | None:
    """Write the call. Return its place if the caller may wait for it later."""
    _, shown, sized = OPS[name]
    group = groups.name_of(dist.ProcessGroup.unbox(given["process_group"]))
    site, through = sites.walk(sys._getframe(2))
    backward = private("graph_task_id")() != -1
    tensors = [] if shown is None else _flat(args[shown])
    compared = tensors if sized is None or sized == shown else _flat(args[sized])
    reduce = REDUCE_OPS[reduce_op_of(given["reduce_op"])] if "reduce_op" in given else ""
    error = sys.exception()
    threaded = not backward and threading.current_thread() is not threading.main_thread()
    site = site or (models.backward_site if backward else ())  # CUDA runs backward on another thread
    # send() is isend() and a wait, so for both the wait is recorded by itself
    is_async = given.get("async_op", name != "monitored_barrier_")

    def describe() -> dict[str, Any]:
        return {
            "group": group,
            "site": site,
            "reduce": reduce,
            "threaded": threaded,
            "loop": "" if backward else loops.relation(site, models.backward_site),
            "handling": summarize(error) if isinstance(error, Exception) else "",
            **_describe_data(name, tensors, compared, given, groups.members_of(group)),
            **_describe_caller(name, through, backward, not is_async),
        }

    plain = repr([value for value in args if type(value) in (int, bool) or _is_sizes(value)])
    shapes = tuple([(tensor.shape, tensor.dtype) for tensor in tensors + compared])
    key = name, group, site, through, backward, threaded, reduce, plain, shapes, type(error).__name__
    place = groups.issue(journal.define("call", key, describe))
    if backward and name == "allreduce_" and "all_reduce" not in through:  # from DDP's reducer
        if not _in_backward:
            private("engine").queue_callback(_end_of_backward)
        _in_backward.append(place)
    return place if is_async else None


def _is_sizes(value: Any) -> bool:
    return type(value) is list and bool(value) and type(value[0]) is int


def _flat(value: Any) -> list[torch.Tensor]:
    return [tensor for part in value for tensor in _flat(part)] if type(value) is list else [value]


def _describe_data(
    name: str,
    tensors: list[torch.Tensor],
    compared: list[torch.Tensor],
    given: dict[str, Any],
    members: list[int],
) -> dict[str, Any]:
    call: dict[str, Any] = {"op": OPS[name][0], "shapes": [list(tensor.shape) for tensor in tensors]}
    call["dtype"] = str(tensors[0].dtype).removeprefix("torch.") if tensors else ""
    if name == "alltoall_":
        call.update(sends=[t.numel() for t in tensors], receives=[t.numel() for t in compared])
    elif name == "alltoall_base_":
        call["sends"] = _shares(tensors[0], given["input_split_sizes"], len(members))
        call["receives"] = _shares(compared[0], given["output_split_sizes"], len(members))
    else:
        call["sizes"] = [tensor.numel() for tensor in compared]
    for field, argument in (("root", "root_rank"), ("peer", "dst"), ("peer", "src")):
        if argument in given:
            call[field] = members[given[argument]]
    return {**call, "tag": given.get("tag", 0)}


def _shares(tensor: torch.Tensor, rows: list[int], members: int) -> list[int]:
    row = tensor.shape[1:].numel()
    return [row * count for count in rows] if rows else [tensor.numel() // members] * members


def _describe_caller(name: str, through: tuple[str, ...], backward: bool, blocking: bool) -> dict[str, Any]:
    origins = {ORIGINS[function] for function in through if function in ORIGINS}
    origin = "join" if "join" in origins else min(origins, default="user")
    if backward and "reduce" in name:
        origin = "gradients"
    called = [function for function in through if function in dist.distributed_c10d.__all__]
    api = called[-1] if called and called[-1] != OPS[name][0] else ""
    return {"origin": origin, "api": api, "blocking": blocking or origin in ("forward", "setup")}


def _keep_handle(boxed: Any, place: int) -> None:
    work = dist.Work.unbox(boxed)
    if work is not None:
        _newest_handle[:] = [work]
        _handles[work] = place


def _on_wait(work: Any, timeout: Any = None) -> Observation:
    place = _handles.pop(work, None)
    if place is not None and not timeout:
        journal.write("wait", calls=[place], site=sites.here())
    yield
    _newest_handle.clear()


@uncompiled
def _end_of_backward() -> None:
    """DDP waits for its buckets in C++, just after this callback."""
    journal.write("wait", calls=_in_backward.copy(), site=models.backward_site)
    _in_backward.clear()
