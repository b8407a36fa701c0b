"""replica-drift: the first step at which replicas differ, and the cause that the evidence supports."""

import math
from bisect import bisect_left
from collections.abc import Iterator

from ..records.events import Event
from ..records.finding import Finding, count, errors_in, few
from ..records.process import Process
from ..records.recording import Ranks
from .drift_causes import UNMANAGED, Cause, cause_at, lone_step
from .matching import POINT_TO_POINT
from .passes import uses_join, where, with_caller
from .replicas import Moment, Replicas, calls_before, line_up, shared_calls

MOST_NAMES = 4
NOT_JUDGED = "replica drift was not judged"


def find(ranks: Ranks) -> list[Finding]:
    findings = [finding for replicas in line_up(ranks) if (finding := _examine(replicas, ranks))]
    errors = sorted(
        errors_in(findings), key=lambda finding: (finding.step or 0, UNMANAGED not in finding.headline)
    )
    notes = list({f.headline: f for f in findings if f.severity == "note"}.values())
    # Once one model has drifted, what it feeds may follow.
    return errors[:1] + notes + list(_sharded(ranks))


def differing_by_step(ranks: Ranks) -> dict[int, list[str]]:
    """For each step that ranks share, the names of the parameters that differ after it."""
    table: dict[int, list[str]] = {}
    for replicas in line_up(ranks):
        for steps in replicas.moments.values():
            names = [replicas.parameter(index)["name"] for index in replicas.differing(steps, "after")]
            table.setdefault(_number(steps), []).extend(names)
    return dict(sorted(table.items()))


def _number(steps: dict[int, Event]) -> int:
    return int(max(step["step"] for step in steps.values())) + 1


def _examine(replicas: Replicas, ranks: Ranks) -> Finding | None:
    members = [rank for rank in replicas.members if rank in ranks]
    moments = sorted(replicas.moments.items())
    if len(members) < 2 or not moments:
        return None
    joins = uses_join(ranks[members[0]])
    if reason := _not_replicas(replicas, ranks):
        return _not_checked(reason, replicas)
    lone: tuple[Moment, dict[int, Event]] | None = None
    parted: tuple[dict[int, Event], list[int], dict[int, Event] | None] | None = None
    apart = longest_apart = 0
    for moment, steps in moments:
        if len(steps) < len(members) and not joins and any(s["before"] != s["after"] for s in steps.values()):
            lone = lone or (moment, steps)
        if len(steps) < 2:
            continue
        before, after = replicas.differing(steps, "before"), replicas.differing(steps, "after")
        rank = min(steps)
        equal_again = parted and rank in parted[0] and not (before and after)
        if (
            parted
            and equal_again
            and _were_averaged(replicas, parted[1], ranks[rank], parted[0][rank], steps[rank])
        ):
            parted, longest_apart, apart = None, max(longest_apart, apart + 1), 0
        if after:
            parted, apart = parted or (steps, after, lone[1] if lone and before else None), apart + 1
        elif len(steps) == len(members):
            lone = None
    if parted and apart > longest_apart:
        steps, indices, skipped = parted
        cause = lone_step(skipped, members) if skipped else cause_at(replicas, steps, ranks)
        return _finding(replicas, skipped or steps, indices, cause, ranks)
    if lone and _others_moved_on(replicas, *lone, ranks):
        return _finding(replicas, lone[1], replicas.indices, lone_step(lone[1], members), ranks)
    if longest_apart:
        reason = (
            f"the replicas differ for up to {count(longest_apart, 'step')} at a time, "
            "then are made equal again"
        )
        return _not_checked(reason, replicas)
    return None


def _not_checked(reason: str, replicas: Replicas) -> Finding:
    subject = "the updates by hand after" if replicas.by_hand else "the optimizer of"
    headline = f"{NOT_JUDGED} for {subject} {where(replicas.optimizer['site'])}: {reason}"
    return Finding("not-checked", "note", headline)


def _not_replicas(replicas: Replicas, ranks: Ranks) -> str:
    """Outside DDP, nothing declares parameters to be replicas: the job's conduct has to."""
    if replicas.by_hand and (reason := _unclear_by_hand(replicas, ranks)):
        return reason
    if replicas.managed:
        return ""
    shared = next((steps for _, steps in sorted(replicas.moments.items()) if len(steps) > 1), None)
    if shared is None:
        return "the ranks train different parameters, outside DDP"
    process = ranks[min(shared)]
    if not replicas.differing(shared, "after" if replicas.by_hand else "grads"):
        return ""
    ops = {call.op for call in set(process.calls) if call.origin == "user" and not call.api}
    apart = replicas.differing(shared, "before")
    if not process.events["model"]:
        on_its_own = apart or ops.intersection(POINT_TO_POINT)
        return "there is no DDP model, and each rank seems to train a part of its own" if on_its_own else ""
    remade = sum(other["site"] == replicas.optimizer["site"] for other in process.events["optimizer"]) > 1
    if remade and all(parameter["model"] is None for parameter in replicas.optimizer["parameters"]):
        return "its parameters are outside DDP and made anew each time, as in an inner loop"
    loose = not any(replicas.parameter(index).get("in_module", True) for index in replicas.indices)
    if apart and (loose or any(op.startswith(("all_gather", "reduce_scatter", "all_to_all")) for op in ops)):
        return "its parameters outside DDP never were equal, and seem to be each rank's own share"
    return ""


def _unclear_by_hand(replicas: Replicas, ranks: Ranks) -> str:
    """Where any change of the weights counts as a step, some are not meant to be alike on all ranks."""
    if not any(replicas.differing(steps, "after") for steps in replicas.moments.values()):
        return ""
    process = next(ranks[rank] for rank in replicas.members if rank in ranks)
    if not replicas.managed and len(process.events["optimizer"]) > 1:
        return "it updates one set of parameters after another, as in an inner loop"
    has_gradients = process.events["backward"] or process.events["gradients"]
    if not has_gradients and any(call.origin == "user" and call.sizes for call in set(process.calls)):
        return "no gradient is computed, and each rank may be trying out weights of its own"
    return ""


def _were_averaged(
    replicas: Replicas, indices: list[int], process: Process, since: Event, until: Event
) -> bool:
    """Local SGD averages the weights. Reloading one rank's only hides that the others' work is lost."""
    calls = process.calls[since["at"] : until["at"]]
    origins = ("user", "gradients") if replicas.by_hand else ("user",)  # by hand, a trial step can be undone
    reduced = sum(
        sum(call.sizes) for call in calls if call.op.startswith("all_reduce") and call.origin in origins
    )
    return reduced >= sum(math.prod(replicas.parameter(index)["shape"]) for index in indices)


def _others_moved_on(replicas: Replicas, moment: Moment, steps: dict[int, Event], ranks: Ranks) -> bool:
    """For a lone step with no shared one after it: the others went past it, and were sent no weights."""
    for rank in set(replicas.members).intersection(ranks).difference(steps):
        process = ranks[rank]
        if process.is_cut:
            return False
        places = shared_calls(process, replicas.members)
        later = process.calls[places[moment[0] - 1] + 1 :] if 0 < moment[0] <= len(places) else process.calls
        if any(
            call.origin == "user" and call.op.startswith(("broadcast", "recv", "all_gather"))
            for call in later
        ):
            return False
        stepped = any(bisect_left(places, calls_before(step)) == moment[0] for step in process.events["step"])
        if stepped or (process.state != "finished" and len(places) <= moment[0]):
            return False
    return replicas.managed


def _finding(
    replicas: Replicas, steps: dict[int, Event], indices: list[int], cause: Cause, ranks: Ranks
) -> Finding:
    names = [replicas.parameter(index)["name"] for index in indices]
    listed = ", ".join(names[:MOST_NAMES]) + (
        f" and {len(names) - MOST_NAMES} more" if names[MOST_NAMES:] else ""
    )
    sites = [*cause.sites, steps[min(steps)]["site"]]
    shared = [at for site in sites for rank in steps for at in ranks[rank].locate(with_caller(site), 2)]
    return Finding(
        "replica-drift",
        "error",
        f"the replicas differ from step {_number(steps)} on: {cause.text}",
        [rank for rank in replicas.members if rank in ranks],
        _number(steps),
        few(cause.locations + shared),
        [
            f"{len(names)} of {count(len(replicas.optimizer['parameters']), 'parameter')}: {listed}",
            *filter(None, [cause.note]),
        ],
        cause.help + " (lesson 03)",
    )


def _sharded(ranks: Ranks) -> Iterator[Finding]:
    optimizers = next(iter(ranks.values())).events["optimizer"]
    names = {
        p["name"] for optimizer in optimizers for p in optimizer["parameters"] if p["model"] == "sharded"
    }
    if names:
        shards = f"{count(len(names), 'parameter')} sharded on purpose (FSDP, DTensor or ignored by DDP)"
        yield Finding("not-checked", "note", f"{NOT_JUDGED} for {shards}")
