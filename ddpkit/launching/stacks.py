"""Asking live ranks where they are, and reading what faulthandler left of a crashed one."""

import linecache
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..probes import sites
from ..probes.lifecycle import STACK_SIGNAL
from ..records.process import Process

FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
PATIENCE = 1.0


def request(processes: list[Process], folder: Path) -> None:
    files = {process: folder / f"{process.name}.stacks" for process in processes}
    listening = {process: file for process, file in files.items() if file.exists()}
    for process in listening:
        with suppress(ProcessLookupError):
            os.kill(process.start.pid, STACK_SIGNAL)
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline and not all(file.stat().st_size for file in listening.values()):
        time.sleep(0.01)
    time.sleep(0.05)  # they are written a line at a time


class Place(NamedTuple):
    path: str
    line: int
    function: str


def attach(process: Process, folder: Path, cells: dict[str, str], roots: list[str]) -> None:
    """Add the main thread's stack to the record."""
    places = _main_threads_stack(folder / f"{process.name}.stacks")
    if not places:
        return
    linecache.checkcache()
    frames = []
    inside = ""  # the innermost library function below the user's code
    for path, line, function in places:
        if path in cells or sites.is_users(path, roots):
            shown = cells.get(path) or path.removeprefix(os.getcwd() + os.sep)
            frames.append((shown, line, linecache.getline(path, line).strip(), function))
        elif not frames and not inside and "ddpkit" not in path:
            inside = f"{function} ({Path(path).name})"
    process.add("stack", frames=frames, inside=inside)


def _main_threads_stack(file: Path) -> list[Place]:
    """Innermost first. faulthandler writes the main thread last."""
    if not file.exists():
        return []
    *_, main_thread = file.read_text(errors="replace").split("(most recent call first)")
    return [Place(_unescaped(path), int(line), name) for path, line, name in FRAME.findall(main_thread)]


def _unescaped(path: str) -> str:
    return path.encode().decode("unicode_escape") if "\\" in path else path
