"""One process's journal, parsed as it grows."""

import json
from bisect import bisect
from collections import defaultdict
from dataclasses import fields
from typing import Any

from .errors import BadRecord
from .events import FIELDS, FORMAT, SITE_FIELDS, Call, Event, Frame, Group, Site
from .finding import Location
from .output import Output

CALL_FIELDS = {field.name for field in fields(Call)} - {"group", "site"}


class Process:
    """What one process did.

    `calls` lists its communication in order. `events` holds the rest by kind; reading adds to each
    `at` (calls made before it), `step` (optimizer steps finished before it) and `order`.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.calls: list[Call] = []
        self.events: defaultdict[str, list[Event]] = defaultdict(list)
        self.output = Output()
        self.rank: int | None = None  # settled by Recording, which sees all processes
        self.text = bytearray()  # the whole lines read so far, as they are saved
        self._unfinished = b""
        self._lines = 0
        self._sites: dict[int | None, Site] = {None: ()}
        self._groups: dict[str, Group] = {}
        self._defined: dict[int, Call] = {}

    def feed(self, data: bytes) -> None:
        """Take more of the journal. A last line without its newline waits for the rest."""
        whole, newline, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        if newline:
            self._read_lines(whole)

    def add(self, kind: str, **values: Any) -> None:
        """Append what the supervisor knows and the process could not write, such as its exit status."""
        if kind == "exit" and self._unfinished:
            values["torn"] = True  # its journal ends in the middle of a line
        self._read_lines(json.dumps({"e": kind, **values}).encode())

    def _read_lines(self, whole: bytes) -> None:
        for line in whole.split(b"\n"):
            self._lines += 1
            try:
                if line.isdigit():
                    self.calls.append(self._defined[int(line)])
                else:
                    self._read_event(json.loads(line))
            except BadRecord:
                raise
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise BadRecord(f"{self.name}.jsonl is damaged at line {self._lines}: {error!r}") from None
        self.text += whole + b"\n"

    def _read_event(self, event: Event) -> None:
        kind = event.pop("e")
        if kind == "start" and event["format"] > FORMAT:
            raise newer_format(f"{self.name}.jsonl", event["format"])
        if self._lines == 1 and kind != "start":
            raise ValueError("a journal begins with a start event")
        for name, expected in FIELDS.get(kind, {}).items():
            if not isinstance(event[name], expected):
                raise TypeError(f"{name} of a {kind} event is not a {expected.__name__}")
        for name in SITE_FIELDS:
            if name == "site" or name in event:
                event[name] = self._sites[event.get(name)]
        if kind == "site":
            self._sites[event["id"]] = tuple(Frame(*frame) for frame in event["frames"])
        elif kind == "group":
            name, members = event["name"], tuple(event["members"])
            self._groups[name] = Group(name, members, event["backend"], f"{name}:{hash(members)}")
        elif kind == "call":
            known = {name: _frozen(value) for name, value in event.items() if name in CALL_FIELDS}
            self._defined[event["id"]] = Call(group=self._groups[event["group"]], site=event["site"], **known)
        else:
            event.update(at=len(self.calls), step=self.steps, order=self._lines)
            self.events[kind].append(event)

    def last(self, kind: str) -> Event:
        """The latest event of a kind, or an empty one."""
        return self.events[kind][-1] if self.events[kind] else {}

    def group(self, name: str) -> Group:
        return self._groups[name]

    def step_of(self, call_index: int) -> int:
        """The optimizer step, counted from 1, that was under way at a call."""
        return 1 + bisect(self.events["step"], call_index, key=lambda step: step["at"])

    def locate(self, site: Site, depth: int = 1) -> list[Location]:
        """The innermost frames of a site, as the locations of a finding."""
        return [Location(self.rank, frame.file, frame.line, frame.source) for frame in site[:depth]]

    @property
    def start(self) -> Event:
        return self.last("start")

    @property
    def steps(self) -> int:
        return len(self.events["step"])

    @property
    def flags(self) -> dict[str, Any]:
        return dict(self.last("flags").get("values", {}))

    @property
    def is_cut(self) -> bool:
        """Whether the process outlived its journal, as it does on a full disk."""
        exited = self.last("exit")
        return not self.last("end") and (exited.get("code") == 0 or bool(exited.get("torn")))

    @property
    def state(self) -> str:
        """running, finished, failed, step-limit (parked by us) or stopped (ended by us)."""
        end, exited = self.last("end"), self.last("exit")
        if end.get("how") == "step-limit":
            return "step-limit"
        # A status that follows a clean end comes from Gloo's teardown, not from the user's code.
        if end:
            return "failed" if end["how"] == "raised" or end.get("code") else "finished"
        if exited.get("by_us"):
            return "stopped"
        if self.is_cut and not exited.get("code"):
            return "finished"
        if exited:
            return "failed"
        return "running"


def newer_format(name: str, version: int) -> BadRecord:
    return BadRecord(f"{name} has format {version}, but this ddpkit reads up to {FORMAT}; upgrade ddpkit")


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
