"""This process's journal. An event is on disk before the call it describes, so it survives a crash."""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

from ..records.calls import Site
from ..records.events import FORMAT, NEWEST_FORMAT, SITE_FIELDS
from . import schedule
from .pages import ROUTINE, Pages
from .settings import settings

MOST_DEFINITIONS = 4096  # remembered; past that they are written again, which keeps memory flat
ENCODER = json.JSONEncoder(separators=(",", ":"), default=repr)

on_new_site: list[Callable[[Site], None]] = []


class Journal:
    def __init__(self) -> None:
        self.name = ""
        self.header: dict[str, Any] = {}
        self.calls = 0
        self.muted = True
        self.ended = False
        self._descriptor: int | None = None
        self._ids: dict[Hashable, int] = {}
        self._next_id = 0
        self._pages: Pages | None = None  # where the journal is kept within a bound
        self.lock = threading.RLock()

    def begin(self, name: str = "", **header: Any) -> None:
        """Start afresh, as a new or forked process must. The file appears with the first event."""
        if self._descriptor is not None:
            os.close(self._descriptor)
        if self._pages:
            self._pages.close()
        Journal.__init__(self)
        self.name = name or f"process-{os.getpid()}-{os.urandom(3).hex()}"
        self.header = {
            "format": FORMAT,
            "pid": os.getpid(),
            "time": time.time(),
            "watches_files": True,
            **header,
        }
        self.muted = False
        if settings.thin:
            self._pages = Pages(self.path(""))

    def become(self, **header: Any) -> None:
        """Learn what this process is for. A spawned one has run the script's top level by now."""
        self.header.update(header)
        if self.is_open:
            self.write("start", **self.header)

    def use_format_2(self) -> None:
        """From here on, a reader of format 1 would miss what it cannot read, so it has to refuse."""
        if self.header.get("format") == FORMAT:
            self.become(format=NEWEST_FORMAT)

    def path(self, suffix: str) -> str:
        return os.path.join(settings.folder, self.name + suffix)

    def write(self, kind: str, **values: Any) -> None:
        """Append an event. A value that is a Site is written as the id of its definition."""
        for name, value in values.items():
            if isinstance(value, tuple) and name in SITE_FIELDS:
                values[name] = self._site_id(value)
        line = _line(kind, values)
        lasts = kind not in ROUTINE
        if self._pages and kind == "call":
            lasts = self._pages.remember(values, line)
        self.append(line, lasts)
        if kind in ROUTINE and kind != "call":  # a definition stays on the page of what it describes
            self._end_overfull_page()

    def write_digests(self, event: int, values: dict[str, Any], lasts: bool) -> None:
        self.append(_line("digests", {"of": event, "values": values}), lasts)

    def define(self, kind: str, key: Hashable, describe: Callable[[], dict[str, Any]]) -> int:
        """The id of something that recurs; it is described the first time only."""
        known = self._ids.get(key)
        if known is not None:
            return known
        with self.lock:
            if len(self._ids) >= MOST_DEFINITIONS:
                self._ids.clear()
            self._ids[key] = number = self.define_once(kind, **describe())
            return number

    def define_once(self, kind: str, **values: Any) -> int:
        """Describe something new, and return its id."""
        with self.lock:
            self._next_id = number = self._next_id + 1
            self.write(kind, id=number, **values)
            return number

    def issue(self, line: bytes) -> int:
        """Write the line that stands for a defined call. Return its place among this process's calls."""
        with self.lock:
            if self._pages and (definition := self._pages.note_call(int(line))):
                self.append(definition)
            self.append(line)
            self.calls += 1
            self._end_overfull_page()
            return self.calls - 1

    def skipped(self, what: str) -> None:
        """Own up to something that went unobserved."""
        self.define("skipped", what, lambda: {"what": what})

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None

    def open(self) -> None:
        self.append(b"")

    @property
    def is_lasting(self) -> bool:
        """Whether what is written now is never dropped."""
        return self._pages is None or self._pages.page.lasts

    def follow_schedule(self) -> None:
        """Between steps: begin a new page if this one is full, or fingerprinting begins or ends here."""
        if self._pages is None:
            return
        if self._pages.page.fullness >= 1 or self._should_last(self._pages) != self.is_lasting:
            self._turn_page(self._pages)

    def _should_last(self, pages: Pages) -> bool:
        return schedule.wants_weights() and pages.has_room

    def _end_overfull_page(self) -> None:
        """A job may go on for long without a step."""
        if self._pages and self._pages.page.fullness >= 2:
            self._turn_page(self._pages)

    def _turn_page(self, pages: Pages) -> None:
        if self.muted:
            return
        with self.lock:
            lasts = self._should_last(pages)
            if self.header["format"] == FORMAT:
                self.header["format"] = NEWEST_FORMAT
                self.append(_line("start", self.header), lasts=True)
            try:
                made = pages.turn(lasts)
            except OSError as error:
                self.give_up(error)
                return
            place = {"number": pages.page.number, "calls": self.calls, "steps": schedule.steps_taken}
            self.append(_line("page", {**place, "lasts": lasts, "made": made}), lasts=True)

    def append(self, line: bytes, lasts: bool = False) -> None:
        """With `lasts`, the line stays in the journal even when its page is dropped."""
        if self.muted:
            return
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self.path(".jsonl"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
                _write_all(self._descriptor, _line("start", self.header))
            if self._pages is None:
                _write_all(self._descriptor, line)
                return
            with self.lock:
                self._pages.count(line)
                if self._pages.descriptor is not None:
                    _write_all(self._pages.descriptor, line)
                if lasts or self._pages.descriptor is None:
                    _write_all(self._descriptor, line)
        except OSError as error:
            self.give_up(error)

    def give_up(self, error: OSError) -> None:
        """A full disk ends the recording, never the training."""
        self.muted = True
        with contextlib.suppress(OSError):
            print(f"ddpkit: recording stopped, the job goes on: {error}", file=sys.stderr)

    def _site_id(self, site: Site) -> int | None:
        if not site:
            return None
        if site not in self._ids:
            for notice in on_new_site:
                notice(site)
        return self.define("site", site, lambda: {"frames": site})


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        written = os.write(descriptor, data)
        data = data[written:]


def _line(kind: str, values: dict[str, Any]) -> bytes:
    return ENCODER.encode({"e": kind, **values}).encode() + b"\n"


journal = Journal()
