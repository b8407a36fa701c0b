"""All the processes of one job, and which of them were its ranks."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .events import Claim, Environment, Log
from .output import Output
from .process import Process

Ranks = dict[int, Process]


@dataclass
class Recording:
    """`info` is what the launcher knew: the target, placement, watch level and outcome."""

    info: dict[str, Any] = field(default_factory=dict)
    processes: list[Process] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    rounds: list[Ranks] = field(default_factory=list)  # a script may spawn ranks more than once

    @property
    def ranks(self) -> Ranks:
        return self.rounds[-1] if self.rounds else {}

    @property
    def world_size(self) -> int:
        return max(world_size_of(self.ranks), self.info.world_size or 0)

    @property
    def main(self) -> Process | None:
        """The process that we started, where it starts ranks without being one."""
        return next((p for p in self.processes if p.start.role == "main" and p.rank is None), None)

    @property
    def parent(self) -> Process | None:
        """The script that spawned the ranks. Under a launch command that is some descendant of `main`."""
        spawners = {process.start.parent for process in self.ranks.values()}
        return next((p for p in self.processes if p.name in spawners and p.rank is None), self.main)

    @property
    def environment(self) -> dict[str, Any]:
        known = (p.last(Environment) for p in [*self.ranks.values(), *self.processes])
        return dict(next((event.values for event in known if event), {}))

    @property
    def backend(self) -> str:
        used = (
            call.group.backend
            for p in self.ranks.values()
            for call in p.calls
            if call.group.backend != "store"
        )
        return next(used, str(self.info.backend))

    def workers_of(self, process: Process) -> list[Process]:
        """Its DataLoader workers, in the order they were started."""
        mine = [p for p in self.processes if p.start.parent == process.name]
        return sorted((p for p in mine if p.start.role == "worker"), key=_launch_order)

    def metric_rows(self) -> list[dict[str, Any]]:
        """What was logged: one row for each rank and step, unless a name was logged twice at a step."""
        rows: list[dict[str, Any]] = []
        for rank, process in (item for ranks in self.rounds for item in ranks.items()):
            by_step: dict[int, dict[str, Any]] = {}
            for event in process.all(Log):
                step = event.row
                if step not in by_step or by_step[step].keys() & event.values.keys():
                    by_step[step] = {"rank": rank, "step": step}
                    rows.append(by_step[step])
                by_step[step].update(event.values)
        return rows

    def settle_ranks(self) -> None:
        """Sort the processes into rounds: a new one begins where a place is taken again."""
        rounds: list[dict[int, Process]] = []
        for process in sorted(self.processes, key=_launch_order):
            place = process.start.get("slot", process.last(Claim).rank)
            if place is None or process.start.role == "worker":
                continue
            if not rounds or place in rounds[-1] or _other_job(process, rounds[-1]):
                rounds.append({})
            rounds[-1][place] = process
        self.rounds = [self._by_rank(places) for places in rounds]

    def _by_rank(self, places: dict[int, Process]) -> Ranks:
        ranks = {p.last(Claim).get("rank", place): p for place, p in places.items()}
        if len(ranks) < len(places):  # two claim one rank; keep them apart for the diagnosis
            ranks = dict(places)
        self._add_absentees(ranks)
        for rank, process in ranks.items():
            process.rank = rank
        return dict(sorted(ranks.items()))

    def _add_absentees(self, ranks: Ranks) -> None:
        """A multiprocessing child that never joined has no rank, but its siblings tell which is missing."""
        missing = sorted(set(range(world_size_of(ranks))) - set(ranks))
        family = _family(next(iter(ranks.values())))
        if missing and family[1]:
            idle = [p for p in self.processes if _family(p) == family and not p.last(Claim)]
            idle = [p for p in idle if "slot" not in p.start]
            if len(idle) == len(missing):
                ranks.update(zip(missing, sorted(idle, key=_launch_order)))


class Follower:
    """Reads a folder of journals into a Recording, taking only what is new each time."""

    def __init__(self, folder: Path, recording: Recording) -> None:
        self.folder, self.recording = folder, recording
        self._read: dict[str, tuple[Process, int]] = {}

    def poll(self) -> bool:
        """Return whether anything was new."""
        grew = False
        for entry in os.scandir(self.folder):
            name, suffix = os.path.splitext(entry.name)
            if suffix != ".jsonl":
                continue
            process, offset = self._read.get(name) or (Process(name), 0)
            if entry.stat().st_size == offset:
                continue
            with open(entry.path, "rb") as journal:
                journal.seek(offset)
                data = journal.read()
            was_known = bool(process.start)
            process.feed(data)
            self._read[name] = process, offset + len(data)
            if process.start and not was_known:
                process.output = Output(self.folder / f"{name}.log")
                self.recording.processes.append(process)
            grew = True
        if grew:
            self.recording.settle_ranks()
        return grew


def world_size_of(ranks: Ranks) -> int:
    claims = [p.last(Claim).world_size or p.start.world_size for p in ranks.values()]
    return max([len(ranks), *claims])


def _launch_order(process: Process) -> tuple[float, str]:
    return process.start.time, process.name


def _family(process: Process) -> tuple[Any, Any]:
    return process.start.parent, process.start.target


def _other_job(process: Process, places: dict[int, Process]) -> bool:
    """Whether it came from another call of mp.spawn than the round so far."""
    first = next(iter(places.values()))
    return first.start.spawn != process.start.spawn
