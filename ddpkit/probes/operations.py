"""Every op, forward and backward, with the line that caused it and fingerprints of what went in and out."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from itertools import pairwise
from types import FrameType
from typing import Any, NamedTuple

import torch
import wrapt
from torch import nn

from ..records.calls import Site
from . import deferred, environment, generators, makers, schedule, sites
from .fingerprint import Round, plain_hash, text_hash
from .internals import arguments_of, in_compiled_call, place_of, private, results_of
from .journal import journal
from .patching import Observation, observe, uncompiled
from .settings import settings

MOST_ROWS_HELD = 2000
# Their outputs are uninitialised memory, which differs between healthy runs.
UNFILLED = ("empty", "new_empty", "resize", "set_", "record_stream")
OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_", "exponential_"}
MOST_GRAPH_CHARACTERS = 20_000
# Fused attention leaves these unfilled when it has no dropout, and its backward is given them.
ATTENTION_SCRATCH = {"philox_seed", "philox_offset", "rng_state", "unused"}

Fingerprint = str | Callable[[], str]  # the text, or what gives it once a GPU has delivered


class Row(NamedTuple):
    """One run of an op."""

    op: int
    inputs: Fingerprint
    outputs: Fingerprint


follow: Callable[[int, Any, Any, Any], Any] | None = None  # runs each op in our place, given its id
_rows: list[Row] = []
_rounds: list[Round] = []  # that the rows' fingerprints come from
_distinct: set[tuple[int, Site, bool]] = set()
_paused = False
_beneath: Any = None  # the mode that was innermost before ours
_stays_on = False
_names: weakref.WeakKeyDictionary[nn.Module, dict[int, str]] = weakref.WeakKeyDictionary()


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
        if follow and journal.header["role"] != "worker":
            return follow(number, op, args, kwargs)
        if settings.level != "ops" or journal.header["role"] == "worker" or not schedule.wants_weights():
            return op(*args, **kwargs)
        with Round() as going_in:
            inputs = _fingerprint(going_in, read_by(op, args, kwargs))
        result = op(*args, **kwargs)
        if not going_in.is_wanted:
            return result
        with Round() as coming_out:
            outputs = _fingerprint(coming_out, [written_by(op, args, result)])
        _rows.append(Row(number, inputs, outputs))
        if callable(inputs) or callable(outputs):
            _rounds.extend((going_in, coming_out))
        if len(_rows) >= MOST_ROWS_HELD:
            flush()
        return result


_watcher = Watcher()  # torch 2.9 crashes if its own stack holds the only reference to a mode


def install() -> None:
    makers.install()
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
    rows, rounds = _rows.copy(), _rounds.copy()
    forget()

    def describe() -> dict[str, Any]:
        return {"rows": [[row.op, _text_of(row.inputs), _text_of(row.outputs)] for row in rows]}

    if rows:
        deferred.write("ops", rounds, describe)


def forget() -> None:
    _rows.clear()
    _rounds.clear()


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
        maker = _running_now()
        makers.note_newest(maker)
        return maker.site, maker.module, False
    _remember_maker()  # activation checkpointing makes nodes during the backward pass
    maker = makers.maker_of(node) or makers.Maker(sites.here(), "")
    return maker.site, maker.module, True


def _remember_maker() -> None:
    if makers.newest_is_unknown():
        makers.note_newest(_running_now())


def _running_now() -> makers.Maker:
    module = _module_path(sys._getframe(1)) if settings.level == "ops" else ""
    return makers.Maker(sites.here(), module)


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


def read_by(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments whose values can affect an op's result."""
    name, _ = _kind(op)
    if name in OVERWRITES:
        args = args[1:]
    if "attention" in name:
        args = _without_scratch(args, arguments_of(op))
    return [*args, *(value for key, value in kwargs.items() if key != "out")]


def written_by(op: Any, args: Any, result: Any) -> Any:
    name, _ = _kind(op)
    if result is None and args:  # it worked in place
        return args[0]
    if "attention" in name and isinstance(result, tuple):
        return _without_scratch(result, results_of(op))
    return result


def _without_scratch(values: Any, declared: list[Any]) -> list[Any]:
    return [value for value, place in zip(values, declared) if place.name not in ATTENTION_SCRATCH]


def _fingerprint(taken: Round, values: Any) -> Fingerprint:
    """This runs twice for each op, so CPU tensors take the short way."""
    parts: list[Any] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            with private("no_torch_function")():
                parts.append(plain_hash(value, any_order=True) or _only(taken.of_each([value])))
        elif isinstance(value, (list, tuple)):
            parts.append(_fingerprint(taken, value))
        elif isinstance(value, (int, float)):
            parts.append(str(value))
    if any(map(callable, parts)):
        return lambda: text_hash([_text_of(part) for part in parts])
    return text_hash(parts)


def _only(hashes: Callable[[], list[str]]) -> Fingerprint:
    return lambda: hashes()[0]


def _text_of(fingerprint: Fingerprint) -> str:
    return fingerprint() if callable(fingerprint) else fingerprint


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
        elif isinstance(value, torch.Generator):
            plain[argument.name] = "given"
        elif argument.name == "size" and all(type(length) is int for length in value):
            plain["size"] = list(value)
    return plain
