"""Reads of files that were made during this check, which is how a cache shows itself."""

import os
import stat
import time
from typing import Any

from . import audits, sites
from .journal import journal
from .settings import settings

_busy = False


def install() -> None:
    audits.listen("open", _on_open)


def _on_open(path: Any, mode: Any, flags: int) -> None:
    global _busy
    if _busy or isinstance(path, int) or flags & (os.O_WRONLY | os.O_TRUNC):
        return
    _busy = True  # looking up a line of source opens a file too
    try:
        _note_read(os.path.abspath(os.fsdecode(path)))
    finally:
        _busy = False


def _note_read(path: str) -> None:
    if path.endswith((".py", ".pyc")) or path.startswith(("/proc/", "/sys/", settings.folder)):
        return
    if not sites.is_users(path, settings.user_roots):
        return
    status = os.stat(path)
    if stat.S_ISREG(status.st_mode) and status.st_mtime >= settings.new_since:
        journal.define("read", path, lambda: _describe(path, status.st_mtime))


def _describe(path: str, written: float) -> dict[str, Any]:
    return {"path": sites.shown_name(path), "site": sites.here(), "time": time.time(), "written": written}
