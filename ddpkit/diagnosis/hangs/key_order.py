"""collective-mismatch in meaning: calls that agree in line, shape and dtype, and are for different keys.

    rank 0:  all_reduce(m["indoor"])   all_reduce(m["outdoor"])
    rank 1:  all_reduce(m["outdoor"])  all_reduce(m["indoor"])

Keys that merely differ prove nothing: each rank may have files of its own. The proof is one pass
of a loop in which the ranks have mostly the same keys, and meet them at different turns.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...records.calls import Call
from ...records.finding import Finding, few, listed
from ...records.kinds import COLLECTIVE_MISMATCH
from ...records.process import Process
from ...records.recording import Ranks
from .matching import Pairing


@dataclass
class Round:
    """One pass of a loop, on two ranks."""

    call: Call
    place: int  # of its first call, on the first rank
    step: int
    ours: list[str] = field(default_factory=list)
    theirs: list[str] = field(default_factory=list)

    @property
    def is_shuffled(self) -> bool:
        shared = set(self.ours) & set(self.theirs)
        misplaced = any(x != y and {x, y} & shared for x, y in zip(self.ours, self.theirs))
        return misplaced and 2 * len(shared) >= len(self.ours)


def find(ranks: Ranks) -> Finding | None:
    if not any(call.key for process in ranks.values() for call in set(process.calls)):
        return None
    for places in Pairing(ranks).places.values():
        first, *others = places
        for other in others:
            pairs = [
                (x, ranks[first].calls[x], ranks[other].calls[y])
                for x, y in zip(places[first], places[other])
            ]
            if all(ours.key == theirs.key for _, ours, theirs in pairs):
                continue
            shuffled = [one for one in _rounds(ranks[first], pairs) if one.is_shuffled]
            if shuffled:
                return _finding(min(shuffled, key=lambda one: one.place), ranks, first, other)
    return None


def _rounds(process: Process, pairs: list[tuple[int, Call, Call]]) -> Iterator[Round]:
    """A pass ends where a key comes round again, or a step is taken."""
    by_site = defaultdict(list)
    for place, ours, theirs in pairs:
        if ours.key and theirs.key and ours.site == theirs.site:
            by_site[ours.site].append((place, ours, theirs))
    for calls in by_site.values():
        current: Round | None = None
        for place, ours, theirs in calls:
            step = process.step_of(place)
            if current and (current.ours[-1], current.theirs[-1]) == (ours.key, theirs.key):
                continue  # a further call for the same keys
            if current and (step != current.step or ours.key in current.ours or theirs.key in current.theirs):
                yield current
                current = None
            current = current or Round(ours, place, step)
            current.ours.append(ours.key)
            current.theirs.append(theirs.key)
        if current:
            yield current


def _finding(walked: Round, ranks: Ranks, first: int, other: int) -> Finding:
    call = walked.call
    ours, theirs = next((x, y) for x, y in zip(walked.ours, walked.theirs) if x != y)
    lines = (*call.site[:1], *call.walk, *call.site[1:2])
    return COLLECTIVE_MISMATCH.finding(
        f"the ranks walk their keys in different orders: rank {first}'s {call.api or call.op} for {ours} "
        f"is paired with rank {other}'s for {theirs}",
        ranks=[first, other],
        step=walked.step if ranks[first].steps else None,
        locations=few(at for line in lines for rank in (first, other) for at in ranks[rank].locate((line,))),
        notes=[
            f"rank {first} walks {listed(walked.ours)}; rank {other} walks {listed(walked.theirs)}",
            "calls pair up by their order alone, so different quantities are mixed and nothing raises",
        ],
        help="walk the same keys in one order on every rank, as with sorted(keys) (lesson 02)",
    )
