"""Where two runs first part: at which step, on which rank, and in what."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...records.events import Backward, Event, Log, Model, Optimizer, Step, split_hashes
from ...records.finding import Location
from ...records.process import Process
from ...records.recording import Recording
from ...records.values import fingerprint, leaves
from ..replicas.lining_up import steps_of
from ..wholeness import unrecorded_ranks
from .sizes import Size, size_between

TRAINING_STAGES = ("initial weights", "weights", "batch", "gradients", "update", "number of steps")
LAST = 1 << 62  # a place after every step


@dataclass
class Difference:
    """The first thing that differs. Steps count from 1; the initial weights are at step 0."""

    step: int | None
    rank: int
    stage: str
    names: list[str] = field(default_factory=list)  # of the parameters, logged values or parts of the result
    size: Size | None = None  # only where the values themselves are at hand
    location: Location | None = None  # for a backward op, the forward line that made it
    op: str | None = None
    module: str | None = None
    backward: bool | None = None

    def __str__(self) -> str:
        names = ", ".join(self.names[:3]) + (f" and {len(self.names) - 3} more" if self.names[3:] else "")
        text = f"in the {self.stage}" + (f" ({names})" if names else "")
        text += (f" at step {self.step}" if self.step else "") + f" on rank {self.rank}"
        if self.op:
            text += f", first in {self.op} ({'backward' if self.backward else 'forward'}"
            text += f" of {self.module})" if self.module else ")"
        return text


class Mark(NamedTuple):
    """Something that a rank recorded, and that the same rank of another run should have too."""

    place: tuple[int, float]  # steps finished, then how far into the next
    stage: str
    value: Any
    event: Event


def marks_of(process: Process) -> dict[Any, Mark]:
    marks: dict[Any, Mark] = {}
    seen: Counter[Any] = Counter()

    def add(key: Any, place: tuple[int, float], stage: str, value: Any, event: Event) -> None:
        seen[key] += 1
        marks[key, seen[key]] = Mark(place, stage, value, event)

    for event in process.all(Model):
        add("model", (event.step, 0), "initial weights", event.hash, event)
    for kind in ("batch", "forward"):
        for event in process.events[kind]:
            add((kind, event.step), (event.step, 2), "batch", event.hash, event)
    backward_at = {event.step: event.order for event in reversed(process.all(Backward))}
    for event in process.all(Log):
        phase = 4.5 if event.order > backward_at.get(event.step, LAST) else 1 if event.step else 3
        for name, value in event.values.items():
            add(("log", name), (event.step, phase), "logged value", {name: value}, event)
    for event in steps_of(process):
        done = event.step
        add(
            ("before", done),
            (done, 1.5 if done else 0),
            "weights" if done else "initial weights",
            event.before,
            event,
        )
        add(("grads", done), (done, 4), "gradients", event.grads, event)
        add(("after", done), (done, 5), "update", event.after, event)
    return marks


def rank_pairs(a: Recording, b: Recording) -> Iterator[tuple[int, Process, Process]]:
    for ours, theirs in zip(a.rounds, b.rounds):
        yield from ((rank, ours[rank], theirs[rank]) for rank in ours if rank in theirs)


def first_difference(a: Recording, b: Recording) -> Difference | None:
    found = [
        first for rank, x, y in rank_pairs(a, b) if (first := _first_on_rank(rank, x, y, _counts_steps(a, b)))
    ]
    if found:
        return min(found, key=lambda candidate: candidate[0])[1]
    if a.world_size != b.world_size:
        return Difference(None, min(a.world_size, b.world_size), "number of ranks")
    if any(run.info.outcome != "finished" for run in (a, b)):  # a rank that was stopped has no result
        return None
    return next(filter(None, map(_in_result, range(a.world_size), a.results, b.results)), None)


def _counts_steps(*recordings: Recording) -> bool:
    """Whether the number of steps is the job's own doing, and was seen."""
    whole = all(not unrecorded_ranks(run) for run in recordings)
    outcomes = {run.info.outcome for run in recordings}
    return whole and all(run.info.watch != "off" for run in recordings) and "step-limit" not in outcomes


def _first_on_rank(
    rank: int, a: Process, b: Process, counts: bool
) -> tuple[tuple[int, float], Difference] | None:
    ours, theirs = marks_of(a), marks_of(b)
    differing = [
        (mark, theirs[key]) for key, mark in ours.items() if key in theirs and _differ(mark, theirs[key])
    ]
    if differing:
        x, y = min(differing, key=lambda pair: (pair[0].place, pair[0].event.order))
        difference = Difference(
            x.place[0] + 1, rank, x.stage, location=next(iter(a.locate(x.event.site)), None)
        )
        if x.stage == "logged value":
            [(name, value)] = x.value.items()
            difference.names, difference.step = [name], x.event.row
            difference.size = size_between(value, y.value[name], x.event.dtypes.get(name))
        elif "optimizer" in x.event:
            difference.names = changed_parameters(a, x.event, x.value, y.value)
        difference.step = 0 if x.stage == "initial weights" else difference.step
        return x.place, difference
    if counts and a.steps != b.steps:
        return (min(a.steps, b.steps), 6), Difference(min(a.steps, b.steps) + 1, rank, "number of steps")
    extra = [
        mark
        for key, mark in (ours | theirs).items()
        if key[0][0] == "log" and (key in ours) != (key in theirs)
    ]
    shared = {key[0][1] for key in ours.keys() & theirs.keys() if key[0][0] == "log"}
    for mark in extra if counts else ():
        if shared.issuperset(mark.value):  # logged by both, but more often by one
            return (LAST, 0), Difference(mark.event.row, rank, "logged value", list(mark.value))
    return None


def _differ(a: Mark, b: Mark) -> bool:
    return bool(a.value and b.value) and repr(a.value) != repr(b.value)  # by repr, NaN equals NaN


def parameter_names(process: Process, step: Event) -> list[str]:
    optimizer = next(event for event in process.all(Optimizer) if event.id == step.optimizer)
    return [parameter.name for parameter in optimizer.parameters]


def changed_parameters(process: Process, step: Event, ours: str, theirs: str) -> list[str]:
    pairs = zip(parameter_names(process, step), split_hashes(ours), split_hashes(theirs))
    return [name for name, x, y in pairs if x != y]


def _in_result(rank: int, a: Any, b: Any) -> Difference | None:
    ours, theirs = dict(leaves(a)), dict(leaves(b))
    paths = [
        p
        for p in ours | theirs
        if p not in ours or p not in theirs or fingerprint(ours[p]) != fingerprint(theirs[p])
    ]
    if not paths:
        return None
    size = size_between(ours.get(paths[0]), theirs.get(paths[0]))
    return Difference(None, rank, "result", [path for path in paths if path], size)


def layer_table(a: Recording, b: Recording) -> list[dict[str, Any]]:
    """For each rank, step and parameter: whether its gradient, and its weights after the step, differ."""
    rows = []
    for rank, x, y in rank_pairs(a, b):
        for ours, theirs in zip(x.all(Step), y.all(Step)):
            columns = (split_hashes(step[what]) for what in ("grads", "after") for step in (ours, theirs))
            for name, g, h, v, w in zip(parameter_names(x, ours), *columns):
                where = {"rank": rank, "step": ours.step + 1, "parameter": name}
                rows.append({**where, "gradient_differs": g != h, "weights_differ": v != w})
    return rows
