"""Where two ranks parted ways, which is often long before they got stuck."""

from bisect import bisect
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest

from ...records.events import Batch, EpochEdge, Leave
from ...records.finding import Location, count
from ...records.process import Process
from ..passes import Pass, passes_of, uses_join, where
from .matching import Fault, Pairing

EVEN_OUT = (
    "give every rank the same number of batches (DistributedSampler pads them), or put the loop under "
    "torch.distributed.algorithms.Join"
)
LEAVE_TOGETHER = "the ranks must leave the loop together: all_reduce or broadcast whatever decides it"


@dataclass
class Parting:
    note: str
    locations: list[Location] = field(default_factory=list)
    help: str = ""
    step: int | None = None


def in_pairing(pairing: Pairing, fault: Fault, a: int, b: int) -> Parting | None:
    """The first time that a line which both ranks run was paired with another line.

    Two lines that each belong to one rank, as in `if rank == 0: ... else: ...`, are meant to pair up.
    """
    places = pairing.places.get(pairing.call(*next(iter(fault.calls.items()))).sequence, {})
    ours, theirs = ([pairing.call(rank, place) for place in places.get(rank, ())] for rank in (a, b))
    common = {call.site for call in ours} & {call.site for call in theirs}
    for position, x, y in zip(range(fault.position or 0), ours, theirs):
        if x.site != y.site and common & {x.site, y.site} and "join" not in (x.origin, y.origin):
            depth = next(depth for depth, (f, g) in enumerate(zip_longest(x.site, y.site)) if f != g)
            return Parting(
                f"the ranks parted ways {count((fault.position or 0) - position, 'call')} "
                f"earlier: rank {a}'s "
                f"{x.op} from {where(x.site[depth:])} was paired with rank {b}'s from "
                f"{where(y.site[depth:])}",
                pairing.ranks[a].locate(x.site[depth:]) + pairing.ranks[b].locate(y.site[depth:]),
                "a call that only some ranks make shifts every later pair: make it on all ranks, or on none",
            )
    return None


def in_training(a: Process, b: Process) -> Parting | None:
    """The first forward or backward pass that one rank ran and the other did not. DDP holds up `a`."""
    if uses_join(a) or uses_join(b):
        return None
    mine, theirs = (
        [one for one in passes_of(p) if one.is_backward or one.builds_a_graph or one.elements] for p in (a, b)
    )
    for number, (x, y) in enumerate(zip_longest(mine, theirs)):
        if x is None or y is None:
            longer, extra = (b, y) if x is None else (a, x)
            if extra.is_forward and not _is_trained_from(extra, mine + theirs):
                return _lone_forward(longer, extra)
            return _ran_out(a, b) if y is None else _ran_out(b, a)
        under_way = number == len(mine) - 1 and x.elements < y.elements and x.elements > 0
        if _shape(x) != _shape(y) and not under_way:
            before = (mine[number - 1], theirs[number - 1]) if number else (None, None)
            if found := _explain(a, x, before[0], y) or _explain(b, y, before[1], x):
                return found
    return None


def _shape(one: Pass) -> tuple[object, ...]:
    if one.is_backward:
        return "backward", one.elements
    return "forward", one.builds_a_graph, one.syncs


def _is_trained_from(forward: Pass, passes: list[Pass]) -> bool:
    trained = {x.site for x, y in pairwise(passes) if y.is_backward}
    return forward.builds_a_graph and (forward.site in trained or not trained)


def _explain(process: Process, mine: Pass, before: Pass | None, theirs: Pass) -> Parting | None:
    """What `process` did wrong, if it is the one that did."""
    rank, step = process.rank, mine.event.step + 1
    after_forward = before is not None and before.is_forward
    if mine.is_forward and not mine.builds_a_graph:
        return _lone_forward(process, mine)
    if mine.is_forward and theirs.is_backward and before and after_forward:
        return Parting(
            f"the ranks parted ways at step {step}: "
            f"rank {rank} ran the forward pass at {where(before.site)} and "
            "skipped its backward(), so from there on gradients of different batches were averaged",
            process.locate(before.site),
            "decide together whether to skip a batch (all_reduce a flag), or run backward() on a zeroed loss",
            step,
        )
    if mine.is_forward and theirs.is_forward and theirs.syncs and not mine.syncs:
        note = f"the ranks parted ways at step {step}: no_sync() covered the forward pass on rank {rank} only"
        return Parting(note, process.locate(mine.site), "enter no_sync() on all ranks or on none", step)
    if mine.is_backward and theirs.is_forward and not after_forward and theirs.builds_a_graph:
        return Parting(
            f"the ranks parted ways at step {step}: "
            f"rank {rank}'s forward pass went around the DDP wrapper, so "
            "its backward() averaged nothing",
            process.locate(mine.around or mine.site),
            "call the wrapper, not .module, on every rank",
            step,
        )
    if mine.is_backward and theirs.is_backward and mine.elements < theirs.elements:
        return Parting(
            f"the ranks parted ways at step {step}: rank {rank}'s backward() left some parameters without a "
            "gradient, and DDP sends a bucket only when all of its gradients are there",
            process.locate(mine.site),
            "pass find_unused_parameters=True to DDP, or use every parameter on every rank",
            step,
        )
    return None


def _lone_forward(process: Process, forward: Pass) -> Parting:
    return Parting(
        f"rank {process.rank} ran a forward pass through the DDP wrapper at "
        f"{where(forward.site)} that others did "
        "not; the wrapper broadcasts buffers, such as BatchNorm's, and expects every rank there",
        process.locate(forward.site),
        "to evaluate on one rank, call the inner model (ddp.module) under torch.no_grad()",
        forward.event.step + 1,
    )


def _ran_out(longer: Process, shorter: Process) -> Parting | None:
    """One rank trains on while the other has left the loop: for want of batches, or by a way of its own."""
    ended = shorter.state == "finished" or bool(shorter.last(Leave))
    loop = "after" if ended else shorter.calls[-1].loop
    if loop == "inner" or (shorter.end and shorter.end.how == "exited" and shorter.end.site):
        return None
    note = f"rank {shorter.rank} left the training loop after {count(shorter.steps, 'step')}"
    theirs, mine = (_batches_in_epochs(process) for process in (longer, shorter))
    exhausted = any(edge.complete for edge in shorter.all(EpochEdge)[-1:])
    if exhausted and theirs[len(mine) - 1 : len(mine)] != mine[-1:]:
        note += f": its loader ran out after {count(mine[-1], 'batch')}, and rank {longer.rank}'s has more"
        return Parting(note, help=EVEN_OUT)
    # With no `loop`, it has run no backward(), so nothing shows where its training loop is.
    if loop in ("branch", "") or (exhausted and loop != "after"):
        return None  # it is at a call of its own
    note += f", while rank {longer.rank} began step {longer.steps + 1}"
    if loop == "outer" and not mine:  # it has fewer batches, or the other rank skipped this call
        return Parting(note, help="every rank must make this call, and after the same number of steps")
    if mine:
        return Parting(note, help=LEAVE_TOGETHER)
    return Parting(
        note + ": their batch counts may be uneven", help=f"{EVEN_OUT}; if they are even, {LEAVE_TOGETHER}"
    )


def _batches_in_epochs(process: Process) -> list[int]:
    starts = [event.order for event in process.all(EpochEdge) if not event.complete]
    counts = [0] * len(starts)
    for batch in process.all(Batch):
        counts[bisect(starts, batch.order) - 1] += 1
    return counts
