"""Who waits for whom, and whether that wait can ever end. No clock is consulted."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...records.calls import POINT_TO_POINT, Call
from ...records.events import Backward, Batch, Event, Forward, Leave, Log, Step, Wait
from ...records.process import Process
from .matching import Fault, Pairing, lane_of

PROGRESS: tuple[type[Event], ...] = (Step, Backward, Forward, Batch, Log, Wait, Leave)


@dataclass
class Holdup:
    place: int
    needs: tuple[int, ...]
    any_of: bool = False  # a receive from any source


class Waiting:
    """`waits` holds each rank that is held up by a call that its partners have not yet reached."""

    def __init__(self, pairing: Pairing, never_started: frozenset[int] = frozenset()) -> None:
        self.pairing, self.ranks, self.never_started = pairing, pairing.ranks, never_started
        self._launched = dict.fromkeys(self.ranks, 0)
        self._arrivals: dict[tuple[str, int], int] = {}
        stuck = self._replay_streams()
        self.waits = {rank: wait for rank, place in stuck.items() if (wait := self._wait_at(rank, place))}
        for rank, process in self.ranks.items():
            held = (self._wait_at(rank, place) for place in _blocked_on_host(process))
            if rank not in self.waits and (wait := next(filter(None, held), None)):
                self.waits[rank] = wait

    def _replay_streams(self) -> dict[int, int]:
        """NCCL calls return at once, so replay what the GPUs can finish: each waits for the one before."""
        finished = self.pairing.calls_in_step()  # these cannot block, and are most of a long job
        queues = {rank: _stream_waits(process, finished) for rank, process in self.ranks.items()}
        heads = {rank: next(queue, None) for rank, queue in queues.items()}
        moved = True
        while moved:
            moved = False
            for rank, head in heads.items():
                before = self._launched[rank]
                while head is not None:
                    self._launched[rank] = head[0]
                    if not self._can_finish(rank, head[1]):
                        break
                    head = heads[rank] = next(queues[rank], None)
                if head is None:
                    self._launched[rank] = len(self.ranks[rank].calls)
                moved = moved or self._launched[rank] != before
        return {rank: head[1] for rank, head in heads.items() if head is not None}

    def _can_finish(self, rank: int, place: int) -> bool:
        call = self.ranks[rank].calls[place]
        if call.op in POINT_TO_POINT or call.root is not None:
            return self._wait_at(rank, place) is None
        # Remember how many members are known to have arrived: asking each anew would be quadratic.
        key = call.group.key, self.pairing.position[rank][place]
        members, arrived = call.group.members, self._arrivals.get(key, 0)
        if arrived == len(members):
            return True
        places = self.pairing.places[key[0]]
        while arrived < len(members):
            member = members[arrived]
            theirs = places.get(member, ())
            if key[1] >= len(theirs) or theirs[key[1]] >= self._launched[member]:
                break
            arrived += 1
        self._arrivals[key] = arrived
        return arrived == len(members)

    def _has_reached(self, rank: int, call: Call, position: int) -> bool:
        return self._is_launched(rank, call, self.pairing.places[call.group.key].get(rank, []), position)

    def _is_launched(self, rank: int, call: Call, places: list[int], position: int) -> bool:
        return position < len(places) and (not _is_queued(call) or places[position] < self._launched[rank])

    def _wait_at(self, rank: int, place: int) -> Holdup | None:
        call, position = self.ranks[rank].calls[place], self.pairing.position[rank][place]
        if call.op not in POINT_TO_POINT:
            needs = tuple(
                other for other in _partners(rank, call) if not self._has_reached(other, call, position)
            )
            return Holdup(place, needs) if needs else None
        lane = lane_of(rank, call)
        if call.peer is None:
            others = tuple(other for other in call.group.members if other != rank)
            sent = sum(len(self.pairing.sends.get((lane[0], other, rank, lane[3]), ())) for other in others)
            return Holdup(place, others, any_of=True) if sent <= position else None
        theirs = (self.pairing.receives if call.op == "send" else self.pairing.sends).get(lane, [])
        if self._is_launched(call.peer, call, theirs, position):
            return None
        return (
            None if call.op == "send" and self.pairing.takes_any_source(lane) else Holdup(place, (call.peer,))
        )

    def is_gone(self, rank: int, call: Call) -> bool:
        """Whether a rank has, of its own accord and without failing, stopped making calls on a group."""
        if rank not in self.ranks:
            return rank in self.never_started
        process = self.ranks[rank]
        if process.is_cut:  # it may have made the call unrecorded
            return False
        left = [event for event in process.all(Leave) if call.group.name.startswith(event.prefix)]
        return process.state == "finished" or (
            process.state != "failed" and any(not event.raising for event in left)
        )

    def absence(self) -> Fault | None:
        """A call that a rank which is gone never joined."""
        faults = []
        for key, places in self.pairing.places.items():
            for position in sorted({len(places.get(rank, ())) for rank in self.pairing.groups[key].members}):
                calls = self.pairing.at_position(key, position)
                if calls:
                    call = self.pairing.call(*next(iter(calls.items())))
                    expected = call.ranks or call.group.members
                    gone = tuple(rank for rank in expected if rank not in calls and self.is_gone(rank, call))
                    faults += [Fault("absence", calls, gone, position)] if gone else []
        for rank, wait in self.waits.items():
            call = self.pairing.call(rank, wait.place)
            silent = all(self.is_gone(other, call) and other not in self.waits for other in wait.needs)
            if call.op in POINT_TO_POINT and silent:
                faults.append(Fault("absence", {rank: wait.place}, wait.needs))
        return min(faults, key=lambda fault: min(fault.calls.values()), default=None)

    def cycle(self) -> Fault | None:
        """Ranks that wait for each other. One that communicates from threads might yet free the rest."""
        stuck = {r for r in self.waits if not any(call.threaded for call in set(self.ranks[r].calls))}
        while freed := {rank for rank in stuck if not self._is_held_by(rank, stuck)}:
            stuck -= freed
        return Fault("cycle", {rank: self.waits[rank].place for rank in sorted(stuck)}) if stuck else None

    def _is_held_by(self, rank: int, stuck: set[int]) -> bool:
        wait = self.waits[rank]
        if wait.any_of:
            call = self.pairing.call(rank, wait.place)
            alive = [other for other in wait.needs if other in stuck or not self.is_gone(other, call)]
            return bool(alive) and stuck.issuperset(alive)
        return not stuck.isdisjoint(wait.needs)


def _is_queued(call: Call) -> bool:
    return call.group.backend == "nccl" and call.op != "new_group"


def _partners(rank: int, call: Call) -> tuple[int, ...]:
    """The ranks without which this rank's call surely cannot finish."""
    members = call.ranks or call.group.members
    if call.root is None:
        return members
    if rank != call.root:
        return (call.root,)
    if call.op == "broadcast":  # it spreads along a tree, and the root meets only its own branches
        start = members.index(rank)
        return tuple(
            members[(start + (1 << bit)) % len(members)] for bit in range((len(members) - 1).bit_length())
        )
    return members


def _stream_waits(process: Process, first: int) -> Iterator[tuple[int, int]]:
    """In order: how many calls had been issued, and the place of the NCCL call then waited for."""
    later: dict[int, list[int]] = {}
    for event in process.all(Wait):
        later.setdefault(event.at, []).extend(event.calls)
    for place, call in enumerate(process.calls[first:], first):
        if call.blocking and _is_queued(call):
            yield place + 1, place
        for waited in later.get(place + 1, ()):
            if _is_queued(process.calls[waited]):
                yield place + 1, waited


def _blocked_on_host(process: Process) -> list[int]:
    """Other calls hold the rank up in person, so only the last thing it did can still be waiting."""
    if not process.calls or process.state in ("finished", "step-limit"):
        return []
    events = [event for kind in PROGRESS for event in process.all(kind)[-1:]]
    latest = max(events, key=lambda event: event.order, default=None)
    if latest and latest.at == len(process.calls):
        places = latest.calls if isinstance(latest, Wait) else []
    else:
        places = [len(process.calls) - 1] if process.calls[-1].blocking else []
    return [place for place in places if not _is_queued(process.calls[place])]
