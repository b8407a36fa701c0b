"""Every op, forward and backward, with the line that caused it and fingerprints of what went in and out."""

import functools
import sys
import threading
import weakref
from itertools import pairwise
from types import FrameType
from typing import Any

import torch
import wrapt
from torch import nn

from ..records.calls import Site
from . import environment, generators, sites
from .fingerprint import fingerprints, plain_hash, text_hash
from .internals import arguments_of, in_compiled_call, number_of, place_of, private
from .journal import journal
from .patching import Observation, observe, uncompiled
from .settings import settings

MOST_ROWS_HELD = 2000
NODES_REMEMBERED = 1 << 15
# Their outputs are uninitialised memory, which differs between healthy runs.
UNFILLED = ("empty", "new_empty", "resize", "set_", "record_stream")
OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_", "exponential_"}
MOST_GRAPH_CHARACTERS = 20_000

_rows: list[list[Any]] = []
_distinct: set[tuple[int, Site, bool]] = set()
_paused = False
_beneath: Any = None  # the mode that was innermost before ours
_stays_on = False
_names: weakref.WeakKeyDictionary[nn.Module, dict[int, str]] = weakref.WeakKeyDictionary()
_makers: list[tuple[int, Site, str]] = [(-1, (), "")] * NODES_REMEMBERED  # who made each autograd node


class Watcher(private("DispatchMode")):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise compiled code falls back to eager, and gives other bits

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `uncompiled` does that, without importing Dynamo

    @uncompiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, computes = _kind(op)
        if not name or torch.compiler.is_compiling():
            return op(*args, **kwargs)
        if not computes:
            _remember_maker()
            return op(*args, **kwargs)
        site, module, backward = _cause()
        if kwargs.get("generator") is not None:
            generators.torch_object_draws(kwargs["generator"], site)

        def describe() -> dict[str, Any]:
            place = {"site": site, "module": module, "backward": backward, "flags": environment.flags()}
            draws = torch.Tag.nondeterministic_seeded in op.tags and _draws(op, args, kwargs)
            return {"name": name, "random": draws, "arguments": _plain_arguments(op, args, kwargs), **place}

        _distinct.add((id(op), site[:1], backward))
        number = journal.define("op", (name, id(op), site, module, backward), describe)
        if settings.level != "ops" or journal.header["role"] == "worker":
            return op(*args, **kwargs)
        read = args[1:] if name in OVERWRITES else args
        inputs = _fingerprint([*read, *[value for key, value in kwargs.items() if key != "out"]])
        result = op(*args, **kwargs)
        _rows.append([number, inputs, _fingerprint([args[0] if result is None and args else result])])
        if len(_rows) >= MOST_ROWS_HELD:
            flush()
        return result


_watcher = Watcher()  # torch 2.9 crashes if its own stack holds the only reference to a mode


def install() -> None:
    _watcher.__enter__()
    if torch.__version__ < "2.13":
        wrapt.register_post_import_hook(
            lambda _: observe(*place_of("build_guards"), _on_build_guards), "torch._dynamo"
        )


def distinct_ops() -> int:
    return len(_distinct)


def pause() -> None:
    global _paused, _beneath
    if not _paused and not _stays_on and _can_switch(_watcher):
        _watcher.__exit__(None, None, None)
        _paused, _beneath = True, private("innermost_mode")()


def resume() -> None:
    global _paused
    if _paused and _can_switch(_beneath):
        _watcher.__enter__()
        _paused = False


def _can_switch(innermost: Any) -> bool:
    """Modes are a stack, one for each thread. Some code puts the thread's state back as it found it."""
    if threading.current_thread() is not threading.main_thread():
        return False
    if private("graph_task_id")() != -1 or torch.is_inference_mode_enabled():
        return False
    if torch.compiler.is_compiling() or in_compiled_call():
        return False
    return private("innermost_mode")() is innermost


def on_compiler_use(*args: Any, **kwargs: Any) -> Observation:
    """The guards of older Dynamos hold only while the mode is on."""
    global _stays_on
    if torch.__version__ < "2.13":
        resume()
        _stays_on = True
    yield


def _on_build_guards(*args: Any, **kwargs: Any) -> Observation:
    """Older Dynamos build guards with modes off and check them with modes on, so every call recompiles."""
    with _watcher:
        yield


def flush() -> None:
    if _rows:
        journal.write("ops", rows=_rows)
        _rows.clear()


def forget() -> None:
    _rows.clear()


def on_compile(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Observation:
    calls = [
        getattr(node.target, "__name__", str(node.target)) for node in graph.graph.nodes if "call" in node.op
    ]
    outputs = len(graph.graph.output_node().all_input_nodes)
    code = graph.code.strip()[:MOST_GRAPH_CHARACTERS]
    journal.write("graph", hash=text_hash((calls, outputs)), ops=len(calls), code=code, site=sites.here())
    yield


@functools.cache
def _kind(op: Any) -> tuple[str, bool]:
    """An op's name, and whether it computes anything. A collective has none: its buffer is in flight."""
    if getattr(op, "namespace", "") != "aten":
        return "", False
    name = op.overloadpacket.__name__
    return name, not name.startswith(UNFILLED) and (not op.is_view or name == "lift_fresh")


def _cause() -> tuple[Site, str, bool]:
    """The user's line and module; for a backward op, those of the forward op that it differentiates."""
    node = private("autograd_node")()
    if node is None:
        return *_remember_maker(always=True), False
    number, site, module = _makers[number_of(node) % NODES_REMEMBERED]
    return (site, module, True) if number == number_of(node) else (sites.here(), "", True)


def _remember_maker(always: bool = False) -> tuple[Site, str]:
    """Note who made the newest autograd node. Without `always`, look only if it is new."""
    number = private("node_number")() - 1
    is_new = _makers[number % NODES_REMEMBERED][0] != number
    if not (always or is_new):
        return (), ""
    frame = sys._getframe(1)
    site, module = sites.walk(frame)[0], _module_path(frame) if settings.level == "ops" else ""
    if is_new:
        _makers[number % NODES_REMEMBERED] = number, site, module
    return site, module


def _module_path(frame: FrameType | None) -> str:
    """The name of the module being called, within the outermost one, from the calls on the stack."""
    modules: list[nn.Module] = []
    call = nn.Module.__call__.__code__
    while frame is not None:
        if frame.f_code is call:
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    path = []
    for inner, outer in pairwise(modules):
        if not isinstance(outer, nn.parallel.DistributedDataParallel):
            path.append(_name_within(outer, inner))
    return ".".join(reversed(path)) or (type(modules[0]).__name__ if modules else "")


def _name_within(outer: nn.Module, inner: nn.Module) -> str:
    if id(inner) not in _names.get(outer, ()):
        _names[outer] = {id(module): name for name, module in outer.named_modules()}
    return _names[outer].setdefault(id(inner), type(inner).__name__)


def _fingerprint(values: Any) -> str:
    parts = []
    for value in values:
        if isinstance(value, torch.Tensor):
            with private("no_torch_function")():
                parts.append(plain_hash(value, any_order=True) or fingerprints([value])[0])
        elif isinstance(value, (list, tuple)):
            parts.append(_fingerprint(value))
        elif isinstance(value, (int, float)):
            parts.append(str(value))
    return text_hash(parts)


def _draws(op: Any, args: Any, kwargs: Any) -> bool:
    """Attention and RNN ops carry the tag even when their dropout is off."""
    given = {**dict(zip((argument.name for argument in arguments_of(op)), args)), **kwargs}
    rates = [argument.name for argument in arguments_of(op) if argument.name in ("dropout_p", "dropout")]
    return all(given.get(name) for name in rates)


def _plain_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for place, argument in enumerate(arguments_of(op)):
        value = args[place] if place < len(args) else kwargs.get(argument.name, argument.default_value)
        if isinstance(value, torch.Tensor):
            plain[argument.name] = str(value.dtype).removeprefix("torch.")
            plain[f"{argument.name}.shape"] = [] if value.is_nested else list(value.shape)
        elif isinstance(value, bool | int | str | None):
            plain[argument.name] = value
    return plain
