"""replica-drift: the first step at which replicas differ, and the cause that the evidence supports."""

from collections.abc import Iterator

from ..records.events import Event
from ..records.finding import Finding, count
from ..records.recording import Ranks
from .drift_causes import Cause, cause_at, lone_step
from .matching import POINT_TO_POINT
from .passes import uses_join
from .replicas import Moment, Replicas, line_up, shared_calls

MOST_NAMES = 4


def find(ranks: Ranks) -> list[Finding]:
    findings = [finding for replicas in line_up(ranks) if (finding := _examine(replicas, ranks))]
    errors = sorted((f for f in findings if f.severity == "error"), key=lambda finding: finding.step or 0)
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
    if reason := _not_replicas(replicas, moments, ranks):
        return _not_checked(reason)
    lone: tuple[Moment, dict[int, Event]] | None = None
    parted: tuple[dict[int, Event], list[int], dict[int, Event] | None] | None = None
    apart = longest_apart = 0
    for moment, steps in moments:
        if len(steps) < len(members) and not joins and any(s["before"] != s["after"] for s in steps.values()):
            lone = lone or (moment, steps)
        if len(steps) < 2:
            continue
        before, after = replicas.differing(steps, "before"), replicas.differing(steps, "after")
        if parted and not (before and after):  # they were made equal again, as in local SGD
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
        return _not_checked(
            f"the replicas differ for up to {count(longest_apart, 'step')} at a time, then are made equal again"
        )
    return None


def _not_checked(reason: str) -> Finding:
    return Finding("not-checked", "note", f"replica drift was not judged: {reason}")


def _not_replicas(replicas: Replicas, moments: list[tuple[Moment, dict[int, Event]]], ranks: Ranks) -> str:
    """Without DDP, nothing declares parameters to be replicas: the job's conduct has to."""
    if any(replicas.is_managed(index) for index in replicas.indices):
        return ""
    shared = next((steps for _, steps in moments if len(steps) > 1), None)
    if shared is None:
        return "the ranks train different parameters, outside DDP"
    process = ranks[min(shared)]
    if process.events["model"] or not replicas.differing(shared, "grads"):
        return ""
    if replicas.differing(shared, "before") or any(call.op in POINT_TO_POINT for call in set(process.calls)):
        return "there is no DDP model, and each rank seems to train a model or a part of its own"
    return ""


def _others_moved_on(replicas: Replicas, moment: Moment, steps: dict[int, Event], ranks: Ranks) -> bool:
    """For a lone step with no shared one after it: the others went past it, and were sent no weights."""
    for rank in set(replicas.members).intersection(ranks).difference(steps):
        process = ranks[rank]
        places = shared_calls(process, replicas.members)
        later = process.calls[places[moment[0] - 1] + 1 :] if 0 < moment[0] <= len(places) else process.calls
        if any(
            call.origin == "user" and call.op.startswith(("broadcast", "recv", "all_gather"))
            for call in later
        ):
            return False
        if process.state != "finished" and len(places) <= moment[0]:
            return False
    return any(replicas.is_managed(index) for index in replicas.indices)


def _finding(
    replicas: Replicas, steps: dict[int, Event], indices: list[int], cause: Cause, ranks: Ranks
) -> Finding:
    names = [replicas.parameter(index)["name"] for index in cause.only or indices]
    listed = ", ".join(names[:MOST_NAMES]) + (
        f" and {len(names) - MOST_NAMES} more" if names[MOST_NAMES:] else ""
    )
    sites = [*cause.sites, steps[min(steps)]["site"]]
    return Finding(
        "replica-drift",
        "error",
        f"the replicas differ from step {_number(steps)} on: {cause.text}",
        [rank for rank in replicas.members if rank in ranks],
        _number(steps),
        list(dict.fromkeys(at for site in sites for rank in steps for at in ranks[rank].locate(site))),
        [
            f"{len(names)} of {count(len(replicas.indices), 'parameter')}: {listed}",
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
        yield _not_checked(
            f"{count(len(names), 'parameter')} sharded on purpose (FSDP, DTensor or ignored by DDP)"
        )
