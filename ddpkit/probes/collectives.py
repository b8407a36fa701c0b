"""Every collective, send and receive, seen in the dispatcher, where DDP's own C++ calls pass too."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from . import groups, keys, loops, models, sites
from .internals import arguments_of, private, redispatcher, reduce_op_of
from .journal import MOST_DEFINITIONS, journal
from .lifecycle import summarize
from .patching import uncompiled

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


@dataclass
class Defined:
    """A kind of call. One inside a loop over keys has a line for each key, and no `line`."""

    description: dict[str, Any]
    is_async: bool  # it is waited for later
    from_reducer: bool  # DDP's reducer makes it
    walks: list[keys.Walk]
    line: bytes = b""
    lines: dict[tuple[str, ...], bytes] = field(default_factory=dict)


def install() -> None:
    library = torch.library.Library("c10d", "IMPL")
    _libraries.append(library)
    for name in OPS:
        library.impl(name, _kernel(name), "BackendSelect", with_keyset=True)
    wait = dist.Work.wait

    @functools.wraps(wait)
    def recorded_wait(work: Any, *args: Any, **kwargs: Any) -> Any:  # too hot a path for `observe`
        if not torch.compiler.is_dynamo_compiling() and _handles:
            _note_wait(work, timed=bool(args or kwargs))
        return wait(work, *args, **kwargs)

    dist.Work.wait = uncompiled(recorded_wait)  # type: ignore[method-assign, assignment]


def _kernel(name: str) -> Callable[..., Any]:
    """This runs for every call, so it only builds a key; `_define` runs when the key is new."""
    op = getattr(torch.ops.c10d, name).default
    names = [argument.name for argument in arguments_of(op)]
    at_group = names.index("process_group")  # the tensors come before it, and the options after
    reduces = "reduce_op" in names
    redispatch, graph_task_id = redispatcher(op), private("graph_task_id")
    onward = private("keys_after")(private("BackendSelect"))
    unbox, main_thread = dist.ProcessGroup.unbox, threading.main_thread().ident
    known: dict[Any, Defined] = {}

    @uncompiled
    def kernel(keyset: Any, *args: Any) -> Any:
        try:
            group, frame = unbox(args[at_group]), sys._getframe().f_back
            reduce = reduce_op_of(args[at_group + 1]) if reduces else None
            backward = graph_task_id() != -1
            options = repr(args[at_group + 1 + reduces :])
            parts = [journal.name, groups.joined, group.group_name, reduce, options, type(sys.exception())]
            parts.append(models.backward_site if backward else threading.get_ident() == main_thread)
            for tensor in _flat(list(args[:at_group])):
                parts += tensor.shape, tensor.dtype
            while frame is not None:
                parts += frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti
                frame = frame.f_back
            key = tuple(parts)
            if (call := known.get(key)) is None:
                if len(known) >= MOST_DEFINITIONS:
                    known.clear()
                call = known[key] = _define(name, args, group, reduce, backward)
            place = journal.issue(call.line or _line_for_key(call))
        except Exception as failure:
            journal.skipped(f"a call of {OPS[name][0]} could not be recorded: {failure!r}")
            return redispatch(keyset & onward, *args)
        if call.from_reducer:
            if not _in_backward:
                private("engine").queue_callback(_end_of_backward)
            _in_backward.append(place)
        result = redispatch(keyset & onward, *args)
        if call.is_async and not call.from_reducer:
            _keep_handle(result[-1] if isinstance(result, tuple) else result, place)
        return result

    return kernel


def _define(name: str, args: Any, process_group: Any, reduce: int | None, backward: bool) -> Defined:
    schema = arguments_of(getattr(torch.ops.c10d, name).default)
    given = {argument.name: argument.default_value for argument in schema}
    given.update(zip(list(given), args))
    _, shown, sized = OPS[name]
    tensors, compared = ([] if place is None else _flat(args[place]) for place in (shown, sized))
    group = groups.name_of(process_group)
    site, through = sites.walk(sys._getframe(1))
    error = sys.exception()
    # send() is isend() and a wait, so for both the wait is recorded by itself
    is_async = given.get("async_op", name != "monitored_barrier_")
    call = {
        "group": group,
        "site": site or (models.backward_site if backward else ()),  # CUDA runs backward on another thread
        "reduce": "" if reduce is None else REDUCE_OPS[reduce],
        "threaded": not backward and threading.current_thread() is not threading.main_thread(),
        "loop": "" if backward else loops.relation(site, models.backward_site),
        "handling": summarize(error) if isinstance(error, Exception) else "",
        **_describe_data(name, tensors, compared, given, groups.members_of(group)),
        **_describe_caller(name, through, backward, not is_async),
    }
    from_reducer = backward and name == "allreduce_" and "all_reduce" not in through
    # An object may carry its own key, and a barrier carries nothing.
    mixes_values = call["origin"] == "user" and tensors and "object" not in call["api"]
    walks = keys.walks_around(sys._getframe(1), models.backward_site) if mixes_values else []
    defined = Defined(call, not call["blocking"], from_reducer, walks)
    if not walks:
        defined.line = b"%d\n" % journal.define_once("call", **call)
    return defined


def _line_for_key(call: Defined) -> bytes:
    found = keys.keys_of(call.walks, sys._getframe(1))
    if found not in call.lines:
        if len(call.lines) >= MOST_DEFINITIONS:
            call.lines.clear()
        key = " / ".join(filter(None, reversed(found)))
        walk = tuple(frame for walk, named in zip(call.walks, found) if named for frame in walk.site)
        call.lines[found] = b"%d\n" % journal.define_once("call", **call.description, key=key, walk=walk)
    return call.lines[found]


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
    for role, argument in (("root", "root_rank"), ("peer", "dst"), ("peer", "src")):
        if argument in given:
            call[role] = members[given[argument]]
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


def _note_wait(work: Any, timed: bool) -> None:
    place = _handles.pop(work, None)
    _newest_handle.clear()
    if place is not None and not timed:  # a wait with a timeout of its own ends by itself
        journal.write("wait", calls=[place], site=sites.here())


@uncompiled
def _end_of_backward() -> None:
    """DDP waits for its buckets in C++, just after this callback."""
    journal.write("wait", calls=_in_backward.copy(), site=models.backward_site)
    _in_backward.clear()
