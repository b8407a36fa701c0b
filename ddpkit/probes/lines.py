"""Following the user's code line by line. It is slow, so it runs only once two runs have differed.

After each line it asks whether a generator moved, and notes the order of each new list of strings.
"""

import sys
from collections import Counter
from collections.abc import Iterable
from types import FrameType
from typing import Any

from ..records.calls import Site
from . import generators, sites
from .fingerprint import text_hash
from .journal import journal
from .patching import uncompiled

MOST_LOOKS_FOR_DRAWS = 200  # for each line: one that ran this often without drawing is left alone
MOST_LOOKS_FOR_ORDER = 3
MOST_STRINGS = 200_000

_looks: Counter[tuple[str, int]] = Counter()
_running: tuple[FrameType, int] | None = None  # the user's line that has had control since the last event
_noted: set[tuple[int, int]] = set()


def install() -> None:
    sys.settrace(_on_event)
    frame: FrameType | None = sys._getframe()
    while frame is not None:  # the script is already running when it imports torch
        if sites.is_user_file(frame.f_code.co_filename):
            frame.f_trace = _on_event
        frame = frame.f_back


@uncompiled
def _on_event(frame: FrameType, event: str, value: Any) -> Any:
    global _running
    if not sites.is_user_file(frame.f_code.co_filename):
        return None
    if event == "line" and _running == (frame, frame.f_lineno):  # a comprehension going round
        return _on_event
    if _running is not None:
        _after_line(*_running, value if event == "return" else None)
    now: FrameType | None = frame.f_back if event == "return" else frame
    while now is not None and not sites.is_user_file(now.f_code.co_filename):
        now = now.f_back
    _running = None if now is None else (now, now.f_lineno or 0)
    return _on_event


def _after_line(frame: FrameType, line: int, returned: Any) -> None:
    path = frame.f_code.co_filename

    def site() -> Site:
        callers = sites.of_frame(frame.f_back)
        return sites.site_of([(path, line, frame.f_code.co_name)]) + callers

    _looks[path, line] += 1
    if _looks[path, line] <= MOST_LOOKS_FOR_DRAWS:
        generators.look_for_draws(site)
    values = [returned]
    if _looks[path, line] <= MOST_LOOKS_FOR_ORDER:
        values += frame.f_locals.values()
    for names in _new_string_lists(values):
        journal.write("order", ordered=text_hash(names), unordered=text_hash(sorted(names)), site=site())


def _new_string_lists(values: list[Any]) -> Iterable[list[str]]:
    for value in values:
        if type(value) in (list, tuple, dict) and 1 < len(value) < MOST_STRINGS:
            key = id(value), len(value)
            if key not in _noted and len(_noted) < MOST_STRINGS and all(type(item) is str for item in value):
                _noted.add(key)
                yield list(value)
