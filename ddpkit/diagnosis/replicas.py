"""Lining up the optimizer steps of ranks that should hold the same parameters."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..records.events import BY_HAND, Event, split_hashes
from ..records.process import Process
from ..records.recording import Ranks
from .matching import POINT_TO_POINT

Moment = tuple[int, int]  # collectives made so far, and steps since the last of them


@dataclass
class Replicas:
    """The parameters of one optimizer that a set of ranks should agree on."""

    members: tuple[int, ...]
    optimizer: Event
    indices: list[int]
    managed: bool  # by DDP
    moments: dict[Moment, dict[int, Event]] = field(default_factory=dict)

    @property
    def by_hand(self) -> bool:
        return self.optimizer.get("type") == BY_HAND

    def differing(self, steps: dict[int, Event], what: str) -> list[int]:
        """The parameters whose `what` (before, grads or after) is not the same on all these ranks."""
        versions = {step[what] for step in steps.values()}
        if len(versions) < 2:
            return []
        columns = list(zip(*map(split_hashes, versions)))
        return [index for index in self.indices if len(set(columns[index])) > 1]

    def parameter(self, index: int) -> dict[str, Any]:
        return dict(self.optimizer["parameters"][index])


def steps_of(process: Process) -> Iterator[Event]:
    """Each step with its `before`, which the journal leaves out when it equals the last `after`."""
    latest: dict[int, str] = {}
    for step in process.events["step"]:
        yield {"before": latest.get(step["optimizer"], ""), **step}
        latest[step["optimizer"]] = step["after"]


def calls_before(step: Event) -> int:
    """A step by hand is noticed late, and not at one moment on all ranks, so its own pass places it."""
    return int(step["began"] if "began" in step else step["at"])


def line_up(ranks: Ranks) -> list[Replicas]:
    """Steps pair up by the collectives before them: under Join, ranks' own step counts part."""
    found: dict[Any, Replicas] = {}
    for rank, process in ranks.items():
        sets = _sets_by_optimizer(process, tuple(ranks), found)
        shared: dict[tuple[int, ...], list[int]] = {}
        since: Counter[tuple[int, int]] = Counter()
        for step in steps_of(process):
            if step.get("unsure") and step["step"]:  # one rank may have loaded its best weights by then
                continue
            for replicas in sets[step["optimizer"]] if step["after"] else ():
                if replicas.members not in shared:
                    shared[replicas.members] = shared_calls(process, replicas.members)
                made = bisect_left(shared[replicas.members], calls_before(step))
                since[id(replicas), made] += 1
                replicas.moments.setdefault((made, since[id(replicas), made]), {})[rank] = step
    return list(found.values())


def shared_calls(process: Process, members: tuple[int, ...]) -> list[int]:
    """The places of the collectives that all `members` take part in."""
    groups = {call.group.key: call.group for call in set(process.calls)}
    wide = {key for key, group in groups.items() if set(members) <= set(group.members)}
    return [
        i
        for i, c in enumerate(process.calls)
        if c.group.key in wide and c.op not in (*POINT_TO_POINT, "new_group")
    ]


def _sets_by_optimizer(
    process: Process, everyone: tuple[int, ...], found: dict[Any, Replicas]
) -> dict[int, list[Replicas]]:
    models = {model["id"]: process.group(model["group"]).members for model in process.events["model"]}
    seen: Counter[Any] = Counter()
    sets: dict[int, list[Replicas]] = {}
    for optimizer in process.events["optimizer"]:
        parameters = optimizer["parameters"]
        kind = tuple((p["name"] if p["model"] in models else "", tuple(p["shape"])) for p in parameters)
        seen[kind] += 1
        indices: dict[tuple[tuple[int, ...], bool], list[int]] = {}
        for index, parameter in enumerate(parameters):
            if parameter["model"] != "sharded":
                members = models.get(parameter["model"]) or next(iter(models.values()), everyone)
                indices.setdefault((members, parameter["model"] is not None), []).append(index)
        sets[optimizer["id"]] = [
            found.setdefault(
                (kind, seen[kind], members, managed), Replicas(members, optimizer, among, managed)
            )
            for (members, managed), among in indices.items()
        ]
    return sets
