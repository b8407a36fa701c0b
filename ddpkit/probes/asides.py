"""What can order ranks besides a collective: a lock, a store, or multiprocessing's own means."""

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import wrapt

from . import accesses, audits, sites
from .journal import journal
from .patching import Observation, observe

MOST_WRITTEN = 10_000
# module -> its classes, and the methods with which one process waits for another
WAITING = {
    "multiprocessing.synchronize": {
        "SemLock": ["__enter__"],
        "Event": ["wait", "is_set"],
        "Barrier": ["wait"],
    },
    "multiprocessing.queues": {"Queue": ["get"], "SimpleQueue": ["get"]},
    "multiprocessing.managers": {"BaseProxy": ["_callmethod"]},
}

_written = 0
_latest: dict[str, int] = {}  # the calls made when each was last written


def install() -> None:
    audits.listen("fcntl.flock", _on_lock)
    audits.listen("fcntl.lockf", _on_lock)
    audits.listen("open", _on_open)
    for name in ("wait", "get", "add", "check", "compare_set"):
        observe(dist.Store, name, _on_use_of("a store"))
    for module in WAITING:
        wrapt.register_post_import_hook(_watch_multiprocessing, module)


def _watch_multiprocessing(module: Any) -> None:
    for kind, methods in WAITING[module.__name__].items():
        for method in methods:
            observe(getattr(module, kind), method, _on_use_of("multiprocessing"))


def _on_use_of(means: str) -> Callable[..., Observation]:
    def on_use(*args: Any, **kwargs: Any) -> Observation:
        if sites.is_user_file(sites.calling_file()):  # PyTorch's own uses order nothing of the user's
            _write(means)
        yield

    return on_use


def _on_lock(descriptor: int, *args: Any) -> None:
    link = f"/proc/self/fd/{descriptor}"
    if sites.here():
        _write(accesses.name_of(os.readlink(link)) if os.path.islink(link) else "a lock")


def _on_open(path: Any, mode: Any, flags: int) -> None:
    if flags & os.O_EXCL and sites.here():
        _write(accesses.name_of(os.path.abspath(os.fsdecode(path))))


def _write(means: str) -> None:
    global _written
    if _latest.get(means) == journal.calls or accesses.is_stopped or journal.header.get("role") == "worker":
        return
    _latest[means] = journal.calls
    _written += 1
    accesses.is_stopped = _written >= MOST_WRITTEN
    journal.write("aside", on=means)
