"""The files that a job writes while it trains, and those that a restart reads back.

Python's audit events tell of each `open` and `rename`. torch.save and safetensors go around those, so
they are wrapped. A file is looked at only after the next step, when it is whole and has its last name.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
import wrapt

from ...records.calls import Site
from ...records.resuming_events import HEADER_BYTES, family_of, holds_tensors
from .. import lifecycle, schedule, sites, steps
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
_thread = threading.local()


def install() -> None:
    sys.addaudithook(_on_audit)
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


def _on_audit(event: str, details: tuple[Any, ...]) -> None:
    if event not in ("open", "os.rename") or getattr(_thread, "is_busy", False) or journal.muted:
        return
    _thread.is_busy = True  # looking up a line of source opens a file too
    try:
        with suppress(OSError, TypeError, ValueError):  # a descriptor, or a path that the call will refuse
            if event == "os.rename":
                _note_move(*details[:2])
            elif not details[2] & (os.O_WRONLY | os.O_RDWR):
                _note_read(details[0])
            elif not details[2] & os.O_APPEND:  # that is a log
                _note_write(details[0])
    finally:
        _thread.is_busy = False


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


def _note_move(source: Any, destination: Any) -> None:
    if os.path.islink(source):  # a pointer to the latest checkpoint, and no checkpoint itself
        return
    for file in _files_at(Path(_real(source))):
        folder, name = os.path.split(os.fsdecode(destination).rstrip(os.sep))
        moved = str(Path(_real(folder), name, file.relative_to(_real(source))))
        if str(file) in _unreported:
            _unreported.setdefault(moved, []).extend(_unreported.pop(str(file)))
        else:  # another rank wrote it, or native code did
            _note_write(moved)


def _files_at(path: Path) -> Iterator[Path]:
    if path.is_dir():
        yield from filter(Path.is_file, path.rglob("*"))
    else:
        yield path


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


def _header_of(path: str) -> bytes | None:
    """None where there is no such file any more, or where reading could take something from the job."""
    _thread.is_busy = True
    try:
        if not os.path.isfile(path) or path.startswith(("/proc/", "/sys/")):
            return None
        with open(path, "rb") as file:
            return file.read(HEADER_BYTES)
    except OSError:
        return None
    finally:
        _thread.is_busy = False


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
