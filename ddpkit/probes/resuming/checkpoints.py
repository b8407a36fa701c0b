"""The files that a job writes while it trains, and those that a restart reads back.

Python's audit events tell of each `open` and `rename`. torch.save and safetensors go around those, so
they are wrapped. A file is looked at only after the next step, when it is whole and has its last name.
"""

import ctypes
import os
import stat
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import wrapt

from ...records.calls import Site
from ...records.resuming_events import HEADER_BYTES, family_of, holds_tensors
from .. import audits, lifecycle, schedule, sites, steps
from ..journal import journal
from ..patching import Observation, observe
from ..settings import settings
from . import holdings

QUIET_SECONDS = 0.5  # for which a file must stay as it is, before another thread counts as done with it
MOST_WAITS = 60


@dataclass(frozen=True)
class Moment:
    """Where the job stood as it wrote a file, or as it took the state that a thread then writes."""

    steps: int
    passes: int
    site: Site
    follows_state_dict: bool = False
    in_background: bool = False


_unreported: dict[str, list[Moment]] = {}  # by path
_state_taken: Moment | None = None
_libc = ctypes.CDLL(None)


def install() -> None:
    audits.listen("open", _on_open)
    audits.listen("os.rename", _on_rename)
    observe(torch.nn.Module, "state_dict", _on_state_dict)
    for module in (torch, torch.serialization):
        observe(module, "save", _on_torch_save)
    wrapt.register_post_import_hook(_watch_safetensors, "safetensors")
    steps.after_step.append(_report_after_step)
    lifecycle.last_words.append(_report_at_end)


def _now() -> Moment:
    return Moment(schedule.steps_taken, holdings.passes, sites.here())


def _on_state_dict(*args: Any, **kwargs: Any) -> Observation:
    global _state_taken
    if _state_taken is None or _state_taken.passes != holdings.passes:  # each submodule comes here too
        _state_taken = replace(_now(), follows_state_dict=True)
    yield


def _on_torch_save(obj: Any = None, f: Any = None, *args: Any, **kwargs: Any) -> Observation:
    if isinstance(f, str | os.PathLike):
        _note_write(f)
    yield


def _watch_safetensors(safetensors: Any) -> None:
    observe(safetensors, "serialize_file", _on_serialize)
    wrapt.wrap_function_wrapper(safetensors, "safe_open", _safe_open)  # a class, which it must still seem


def _on_serialize(tensors: Any = None, filename: Any = "", *args: Any, **kwargs: Any) -> Observation:
    _note_write(filename)
    yield


def _safe_open(original: Any, instance: None, args: Any, kwargs: Any) -> Any:
    with suppress(OSError, TypeError, LookupError):
        _note_read(args[0] if args else kwargs["filename"])
    return original(*args, **kwargs)


def _on_open(path: Any, mode: Any, flags: int) -> None:
    if not flags & (os.O_WRONLY | os.O_RDWR):
        _note_read(path)
    elif not flags & os.O_APPEND:  # that is a log
        _note_write(path)


def _real(path: Any) -> str:
    return os.path.realpath(os.fsdecode(path))


def _note_write(path: Any) -> None:
    if not (schedule.steps_taken and sites.is_users(_real(path), settings.user_roots)):
        return
    if _real(path).startswith(_real(settings.folder) + os.sep):
        return
    moment = _now()
    if _state_taken and threading.current_thread() is not threading.main_thread():
        moment = replace(_state_taken, in_background=True)
    elif _state_taken and _state_taken.passes == moment.passes:
        moment = replace(moment, follows_state_dict=True)
    _unreported.setdefault(_real(path), []).append(moment)
    holdings.forget_buffers()


def _on_rename(given: Any, destination: Any, *folders: int) -> None:
    if os.path.islink(given):  # a pointer to the latest checkpoint, and no checkpoint itself
        return
    source = _real(given)
    folder, name = os.path.split(os.fsdecode(destination).rstrip(os.sep))
    inside = [os.path.join(top, file) for top, _, files in os.walk(source) for file in files]
    for path in inside or [source]:
        moved = os.path.join(_real(folder), name) + path.removeprefix(source)
        if path in _unreported:
            _unreported.setdefault(moved, []).extend(_unreported.pop(path))
        else:  # another rank wrote it, or native code did
            _note_write(moved)


def _note_read(given: Any) -> None:
    if "families" not in settings.resume:
        return
    path = sites.shown_name(_real(given))
    if family_of(path) not in settings.resume["families"]:
        return
    written = os.stat(given).st_mtime
    if written < settings.resume["restarted_at"]:  # a later one is the restart's own
        journal.write("read-back", path=path, is_the_users=written < settings.new_since, site=sites.here())
        holdings.look_at_next_pass()


def _report_after_step() -> None:
    """A thread may not be done with its files until the end."""
    for path, moments in list(_unreported.items()):
        if not any(moment.in_background for moment in moments):
            _report(path)


def _report_at_end() -> None:
    _wait_for_threads()
    for path in list(_unreported):
        _report(path)


def _report(path: str) -> None:
    moments, header = _unreported.pop(path, []), _header_of(path)
    if not header:
        return
    for moment in dict.fromkeys(moments):
        fields = {**asdict(moment), "site": moment.site, "is_binary": holds_tensors(header)}
        journal.write("saved", path=sites.shown_name(path), **fields)


def _header_of(path: str) -> bytes:
    """Read through libc, so that no probe takes it for the job's own doing. A pipe is left alone."""
    try:
        if path.startswith(("/proc/", "/sys/")) or not stat.S_ISREG(os.stat(path).st_mode):
            return b""
        descriptor = _libc.open(os.fsencode(path), os.O_RDONLY)
        try:
            return os.read(descriptor, HEADER_BYTES)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def _wait_for_threads() -> None:
    """The job is to be stopped after its checkpoint is complete, and not in the middle of it."""
    awaited = [sites.path_of(shown) for shown in settings.resume.get("awaits", [])]
    if not awaited or journal.header.get("role") in ("worker", "helper") or not schedule.steps_taken:
        return
    sizes = None
    for _ in range(MOST_WAITS):
        earlier, sizes = sizes, list(map(_size_if_new, awaited))
        if all(sizes) and sizes == earlier:
            return
        time.sleep(QUIET_SECONDS)


def _size_if_new(path: str) -> int:
    try:
        status = os.stat(path)
    except OSError:
        return 0
    return status.st_size if status.st_mtime >= settings.new_since else 0
