"""Pairing the ranks' calls: the n-th collective on a group goes with the n-th of every other member.

This looks only at the calls issued, never at where ranks block, so it holds for NCCL and Gloo alike.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...records.calls import POINT_TO_POINT, Call, Group
from ...records.recording import Ranks

Lane = tuple[str, int | None, int | None, int]  # group, sender (None for any), receiver, tag


@dataclass
class Fault:
    """Proof that a job is wrong. `calls` holds the place of each involved rank's call."""

    kind: str  # clash, absence or cycle
    calls: dict[int, int]
    absent: tuple[int, ...] = ()
    position: int | None = None  # how many collectives on the group came before


class Pairing:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.groups: dict[str, Group] = {}
        self.places: dict[str, dict[int, list[int]]] = defaultdict(dict)  # group -> rank -> its calls there
        self.sends: dict[Lane, list[int]] = defaultdict(list)
        self.receives: dict[Lane, list[int]] = defaultdict(list)
        self.position: dict[int, list[int]] = {}  # rank -> for each call, how many came before in its lane
        for rank in ranks:
            self._sort_calls(rank)

    def _sort_calls(self, rank: int) -> None:
        lanes: dict[Call, list[int]] = {}
        self.position[rank] = positions = []
        for place, call in enumerate(self.ranks[rank].calls):
            lane = lanes.get(call)
            if lane is None:
                lane = lanes[call] = self._lane_list(rank, call)
            positions.append(len(lane))
            lane.append(place)

    def _lane_list(self, rank: int, call: Call) -> list[int]:
        if call.op in POINT_TO_POINT:
            return (self.sends if call.op == "send" else self.receives)[lane_of(rank, call)]
        self.groups[call.group.key] = call.group
        return self.places[call.group.key].setdefault(rank, [])

    def call(self, rank: int, place: int) -> Call:
        return self.ranks[rank].calls[place]

    def at_position(self, group: str, position: int) -> dict[int, int]:
        """The place of each rank's call at a position, for the ranks that got that far."""
        return {
            rank: places[position] for rank, places in self.places[group].items() if position < len(places)
        }

    def calls_in_step(self) -> int:
        """How many calls, from the first, are collectives that all their members make at the same place."""
        limits = [len(process.calls) for process in self.ranks.values()]
        limits += [places[0] for lanes in (self.sends, self.receives) for places in lanes.values() if places]
        for key, places in self.places.items():
            members = self.groups[key].members
            first = places.get(members[0], [])
            for other in (places.get(member, []) for member in members):
                if other != first:
                    limits.append(min(set(other).symmetric_difference(first)))
        return min(limits, default=0)

    def takes_any_source(self, lane: Lane) -> bool:
        """Then which send goes with which receive is decided by timing."""
        return bool(self.receives.get((lane[0], None, lane[2], lane[3])))

    def first_clash(self) -> Fault | None:
        """The earliest calls that were paired and do not fit together."""
        clashes = [*filter(None, map(self._clash_on, self.places)), *self._transfer_clashes()]
        return min(clashes, key=lambda clash: min(clash.calls.values()), default=None)

    def _clash_on(self, group: str) -> Fault | None:
        numbers: dict[Any, int] = {}
        rows = []
        for rank, places in self.places[group].items():
            calls = self.ranks[rank].calls
            number = {call: numbers.setdefault(signature(call), len(numbers)) for call in set(calls)}
            rows.append([number[calls[place]] for place in places])
        longest = max(rows, key=len)
        suspects = [
            next(position for position, number in enumerate(row) if number != longest[position])
            for row in rows
            if row != longest[: len(row)]
        ]
        exchanges = {number for kind, number in numbers.items() if kind[0].startswith("all_to_all")}
        if exchanges:
            suspects += [p for p, n in enumerate(longest) if n in exchanges and self._splits_differ(group, p)]
        if not suspects:
            return None
        return Fault("clash", self.at_position(group, min(suspects)), position=min(suspects))

    def _splits_differ(self, group: str, position: int) -> bool:
        order = {rank: index for index, rank in enumerate(self.groups[group].members)}
        calls = {order[rank]: self.call(rank, at) for rank, at in self.at_position(group, position).items()}
        whole = {i: call for i, call in calls.items() if len(call.sends) == len(call.receives) == len(order)}
        return any(a.sends[j] != b.receives[i] for i, a in whole.items() for j, b in whole.items())

    def _transfer_clashes(self) -> Iterator[Fault]:
        for lane, sent in self.sends.items():
            _, sender, receiver, _ = lane
            if sender is None or receiver is None or self.takes_any_source(lane):
                continue
            for send, receive in zip(sent, self.receives.get(lane, ())):
                a, b = self.call(sender, send), self.call(receiver, receive)
                if (a.dtype, a.sizes) != (b.dtype, b.sizes):
                    yield Fault("clash", {sender: send, receiver: receive})
                    break


def lane_of(rank: int, call: Call) -> Lane:
    sender, receiver = (rank, call.peer) if call.op == "send" else (call.peer, rank)
    return call.group.key, sender, receiver, call.tag


def signature(call: Call) -> tuple[Any, ...]:
    """What must be equal in paired collectives. Groups of one involve nobody else, so any two pair up."""
    return call.op, call.dtype, call.sizes, call.root, call.reduce, call.ranks if len(call.ranks) > 1 else ()
