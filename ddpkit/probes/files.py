"""Files that this run reads and an earlier run of the same check wrote, such as a checkpoint."""

import os
import stat
import sys
from typing import Any

from . import sites
from .journal import journal
from .settings import settings

_busy = False


def install() -> None:
    sys.addaudithook(_on_audit)


def _on_audit(event: str, details: tuple[Any, ...]) -> None:
    global _busy
    if event != "open" or _busy or isinstance(details[0], int) or details[2] & (os.O_WRONLY | os.O_TRUNC):
        return
    _busy = True  # looking up a line of source opens a file too
    try:
        _note_read(os.path.abspath(os.fsdecode(details[0])))
    except (OSError, TypeError, ValueError):
        pass
    finally:
        _busy = False


def _note_read(path: str) -> None:
    if path.endswith((".py", ".pyc")) or path.startswith(("/proc/", "/sys/")) or not sites.is_user_file(path):
        return
    status = os.stat(path)
    if stat.S_ISREG(status.st_mode) and status.st_mtime >= settings.new_since:
        journal.define("read", path, lambda: {"path": sites.shown_name(path), "site": sites.here()})
