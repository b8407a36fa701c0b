"""Asking live ranks where they are, and reading what faulthandler left of a crashed one."""

import linecache
import os
import re
import time
from contextlib import suppress
from pathlib import Path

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


def attach(process: Process, folder: Path, cells: dict[str, str], roots: list[str]) -> None:
    """Add the main thread's stack, which faulthandler writes last, to the record."""
    file = folder / f"{process.name}.stacks"
    threads = file.read_text(errors="replace").split("(most recent call first)") if file.exists() else []
    places = [
        (_unescaped(path), int(line), name) for path, line, name in FRAME.findall("".join(threads[-1:]))
    ]
    if not places:
        return
    linecache.checkcache()
    own = [place for place in places if place[0] in cells or sites.is_users(place[0], roots)]
    frames = [
        (
            cells.get(path) or path.removeprefix(os.getcwd() + os.sep),
            line,
            linecache.getline(path, line).strip(),
            name,
        )
        for path, line, name in own
    ]
    library = [place for place in places[: places.index(own[0]) if own else None] if "ddpkit" not in place[0]]
    process.add(
        "stack", frames=frames, inside=f"{library[0][2]} ({Path(library[0][0]).name})" if library else ""
    )


def _unescaped(path: str) -> str:
    return path.encode().decode("unicode_escape") if "\\" in path else path
