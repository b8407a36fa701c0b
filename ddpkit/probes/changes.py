"""Telling the check's guard of each change to a file, before it is made.

Where it can, the kernel does the telling (see seccomp.py). Elsewhere, as on macOS, Python's audit events
do, with the two native writers that checkpoints go through.
"""

import errno
import functools
import json
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

import wrapt

from . import seccomp
from .seccomp import Action
from .settings import settings

AGREED = b"y"
# audit event -> what it does, and for each path the argument that holds it and its folder's descriptor
AUDITED: dict[str, tuple[Action, dict[int, int | None]]] = {
    "os.truncate": ("write", {0: None}),
    "sqlite3.connect": ("write", {0: None}),
    "os.rename": ("move", {0: 2, 1: 3}),
    "os.link": ("link", {0: 2, 1: 3}),
    "os.remove": ("remove", {0: 1}),
    "os.rmdir": ("remove", {0: 1}),
    "os.mkdir": ("create", {0: 2}),
    "os.symlink": ("create", {1: 2}),
    "os.utime": ("touch", {0: 3}),
    "os.chmod": ("touch", {0: 2}),
}


def install() -> None:
    if settings.guarded_by == "kernel":
        _hand_over_to_the_kernel()
        return
    sys.addaudithook(_on_audit)
    wrapt.register_post_import_hook(_wrap_torch_save, "torch")
    wrapt.register_post_import_hook(_wrap_safetensors, "safetensors")


def _hand_over_to_the_kernel() -> None:
    try:
        listener = seccomp.install()
    except OSError as error:
        if error.errno == errno.EBUSY:  # we have inherited the filter
            return
        raise
    _ask({}, listener)
    os.close(listener)  # so that, once the guard is gone, nothing can be changed


def _ask(question: dict[str, Any], *descriptors: int) -> bool:
    message = json.dumps({"journals": settings.folder, **question}).encode() + b"\n"
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(settings.guard)
        socket.send_fds(connection, [message], descriptors)
        return connection.recv(1) == AGREED


def _announce(action: Action, *paths: str) -> None:
    if not _ask({"action": action, "paths": paths}):
        raise OSError(errno.EROFS, "ddpkit cannot keep the original safe", paths[0])


def _on_audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        path, _, flags = arguments
        action = seccomp.action_of_open(flags)
        if action and not isinstance(path, int):
            _announce(action, _absolute(path))
    elif event in AUDITED:
        action, places = AUDITED[event]
        folders = {name: -1 if folder is None else arguments[folder] for name, folder in places.items()}
        _announce(action, *(_absolute(arguments[name], folder) for name, folder in folders.items()))


def _absolute(path: Any, folder: int | None = -1) -> str:
    if isinstance(path, int):
        return _path_of(path)
    start = os.getcwd() if folder is None or folder < 0 else _path_of(folder)
    return os.path.join(start, os.fsdecode(path))


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")


def _wrap_torch_save(torch: Any) -> None:
    torch.save = torch.serialization.save = _announcing(torch.save, "f")


def _wrap_safetensors(safetensors: Any) -> None:
    safetensors.serialize_file = _announcing(safetensors.serialize_file, "filename")


def _announcing(writer: Callable[..., Any], keyword: str) -> Callable[..., Any]:
    """Both writers take the data first, and then the file."""

    @functools.wraps(writer)
    def announce_and_write(*args: Any, **kwargs: Any) -> Any:
        file = args[1] if len(args) > 1 else kwargs.get(keyword)
        if isinstance(file, str | os.PathLike):
            _announce("write", _absolute(file))
        return writer(*args, **kwargs)

    return announce_and_write
