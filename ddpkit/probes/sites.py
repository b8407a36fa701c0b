"""Which line of the user's code is running, as against a line of torch, a framework or ddpkit."""

import linecache
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from types import FrameType

from ..records.calls import Frame, Site
from .settings import settings

DEPTH = 4  # user frames kept in a site
PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
PROGRAMS = sysconfig.get_path("scripts") + os.sep  # such as torchrun
LIBRARY_PARTS = {"site-packages", "dist-packages"}

cell_names: dict[str, str] = {}  # a notebook cell's made-up file name -> "cell 4"


@cache
def is_user_file(path: str) -> bool:
    return path in cell_names or is_users(path, settings.user_roots)


def is_users(path: str, roots: list[str]) -> bool:
    """Anything that is not installed, and under `roots` even that."""
    if path.startswith("<") or "torchinductor_" in path:
        return path == "<stdin>"
    root = next((root for root in roots if (path + os.sep).startswith(root + os.sep)), "")
    installed = (PACKAGE, STANDARD_LIBRARY, PROGRAMS)
    ours = any(path.startswith(folder) and len(folder) > len(root) for folder in installed)
    return not ours and not LIBRARY_PARTS.intersection(path[len(root) :].split(os.sep))


def shown_name(path: str) -> str:
    """A cell's name, or a path relative to where the job was started."""
    return cell_names.get(path) or path.removeprefix(settings.started_in + os.sep)


def path_of(shown: str) -> str:
    cells = {name: path for path, name in cell_names.items()}
    return cells.get(shown) or os.path.join(settings.started_in, shown)


def site_of(places: Iterable[tuple[str, int, str]]) -> Site:
    """The site for (file, line, function) triples, innermost first."""
    return _site(tuple((path, line, name) for path, line, name in places if is_user_file(path))[:DEPTH])


@lru_cache(maxsize=4096)
def _site(places: tuple[tuple[str, int, str], ...]) -> Site:
    return tuple(
        Frame(shown_name(path), line, linecache.getline(path, line).strip(), function)
        for path, line, function in places
    )


def walk(frame: FrameType | None) -> tuple[Site, tuple[str, ...]]:
    """The user's frames, and the names of the library functions between them and `frame`."""
    places: list[tuple[str, int, str]] = []
    through = []
    while frame is not None:
        code = frame.f_code
        if is_user_file(code.co_filename):
            places.append((code.co_filename, frame.f_lineno or 0, code.co_name))
            if len(places) == DEPTH:
                break
        elif not places:
            through.append(code.co_name)
        frame = frame.f_back
    return _site(tuple(places)), tuple(through)


def of_frame(frame: FrameType | None) -> Site:
    site, _ = walk(frame)
    return site


def here() -> Site:
    site, _ = walk(sys._getframe(1))
    return site


def calling_file(skip: tuple[str, ...] = ()) -> str:
    """The file that called into a probe, past our own frames and those of files ending in `skip`."""
    return caller_past(lambda path: path.endswith(skip))


def caller_past(is_skipped: Callable[[str], bool]) -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        path = frame.f_code.co_filename
        if is_user_file(path) or not (path.startswith(PACKAGE) or is_skipped(path)):
            return path
        frame = frame.f_back
    return ""


def definition_of(function: object) -> Site:
    code = getattr(function, "__code__", None)
    return site_of([(code.co_filename, code.co_firstlineno, code.co_name)]) if code else ()
