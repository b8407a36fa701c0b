"""Everything that one run's record shows. A live job and a saved one go through the same code."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..records.finding import Finding, count, errors_in, name_ranks
from ..records.recording import Ranks, Recording, world_size_of
from . import drift, failures, key_order, mismatch, risks, sharding
from .epochs import epochs_of
from .matching import Pairing
from .waiting import Waiting
from .wholeness import cut_ranks, is_whole, missing_ranks, not_whole, unfinished_ranks

SIGNS_OF_WORK = ("rank", "group", "step", "batch", "draw", "log")


@dataclass
class Standing:
    """Whether a job can still finish."""

    fatal: Finding | None = None
    waits: list[str] = field(default_factory=list)
    waiting_ranks: set[int] = field(default_factory=set)


def standing(recording: Recording) -> Standing:
    result = Standing()
    for ranks in recording.rounds:
        started = recording.info.get("world_size")  # known when we started every rank ourselves
        waiting = Waiting(Pairing(ranks), frozenset(range(started, world_size_of(ranks)) if started else ()))
        result = Standing(_fatal(ranks, waiting), mismatch.who_waits(waiting), set(waiting.waits))
        if result.fatal:
            return result
    resultless = [process for process in failures.left_without_result(recording) if not process.is_cut]
    if failed := failures.parent_failure(recording) or resultless:
        result.fatal = failures.find(failed, recording.ranks)
    return result


def _fatal(ranks: Ranks, waiting: Waiting) -> Finding | None:
    """Calls that clash come first, since Gloo aborts on some; a failure explains the waits that follow."""
    if clash := waiting.pairing.first_clash():
        finding = mismatch.find(waiting, clash)
        finding.notes += [f"rank {p.rank} then {failures.cause_of(p)}" for p in failures.culprits(ranks)[:1]]
        return finding
    failed = failures.culprits(ranks)
    # A rank that raised while it was held up only ran into its own timeout.
    own = [
        process for process in failed if process.rank not in waiting.waits or not failures.timed_out(process)
    ]
    if not own and (fault := waiting.absence() or waiting.cycle()):
        return mismatch.find(waiting, fault)
    return failures.find(own or failed, ranks) if failed else _double_claim(ranks)


def _double_claim(ranks: Ranks) -> Finding | None:
    claims: dict[int, list[int]] = {}
    for place, process in ranks.items():
        if process.last("rank"):
            claims.setdefault(process.last("rank")["rank"], []).append(place)
    for claimed, places in claims.items():
        if len(places) > 1:
            return Finding(
                "collective-mismatch",
                "error",
                f"{len(places)} processes call init_process_group as rank {claimed}",
                places,
                locations=[
                    at for place in places for at in ranks[place].locate(ranks[place].last("rank")["site"])
                ],
                help="give every process its own rank (lesson 02)",
            )
    return None


def diagnose(recording: Recording) -> list[Finding]:
    now = standing(recording)
    findings = [now.fatal] if now.fatal else []
    if not findings and recording.info.get("outcome") in ("timed-out", "interrupted"):
        findings.append(failures.out_of_time(recording, now.waits))
    lost = [process for process in recording.ranks.values() if process.state == "failed"]
    if not findings and lost and not missing_ranks(recording) and not unfinished_ranks(recording):
        findings.append(failures.find(lost, recording.ranks))
    silent = [f for ranks in recording.rounds for f in _silent_faults(recording, ranks)]
    if now.fatal and now.fatal.severity == "error":  # what a broken job does is mostly a consequence
        now.fatal.notes += [
            f"also seen: {finding.headline}"
            for finding in errors_in(silent)
            if finding.kind != "replica-drift"
        ]
    else:
        findings += {finding.headline: finding for finding in silent}.values()
    findings += risks.flags_not_inherited(recording)
    findings += risks.gpu_predictions(recording)
    findings += _gaps(recording, now)
    return sorted(findings, key=lambda finding: finding.severity != "error")


def _silent_faults(recording: Recording, ranks: Ranks) -> list[Finding]:
    drifts = drift.find(ranks)
    mixed = key_order.find(ranks)
    if mixed:
        following = [found for found in errors_in(drifts) if (found.step or 0) >= (mixed.step or 0)]
        mixed.notes += [f"also seen: {found.headline}" for found in following]
        drifts = [mixed, *(found for found in drifts if found not in following)]
    return drifts + sharding.find(recording, ranks)


def is_idle(recording: Recording) -> bool:
    """Whether a script did nothing that can be checked, as when it only printed its usage."""
    if recording.ranks and (recording.info.get("function") or recording.info.get("watch") == "off"):
        return False
    return not any(process.events[kind] for process in recording.ranks.values() for kind in SIGNS_OF_WORK)


def _gaps(recording: Recording, now: Standing) -> Iterator[Finding]:
    def gap(headline: str, ranks: list[int], advice: str = "", notes: tuple[str, ...] = ()) -> Finding:
        return Finding("not-checked", "note", headline, ranks, notes=list(notes), help=advice)

    if recording.info.get("outcome") == "recorded":
        if missing := missing_ranks(recording):
            advice = "copy every machine's folder into this one; a rank that never started has none"
            yield gap(f"the record of {name_ranks(missing)} is missing", missing, advice)
        if (unfinished := unfinished_ranks(recording)) and not now.fatal:
            headline = (
                f"the record of {name_ranks(unfinished)} has no end: still running, killed, or out of disk"
            )
            yield gap(
                headline, unfinished, "a rank that others wait for may only be slow", tuple(now.waits[:4])
            )
    if cut := cut_ranks(recording):
        yield not_whole(cut)
    if earlier := recording.info.get("earlier_jobs"):
        headline = (
            f"the folder also holds {count(len(earlier), 'earlier job')} or restart; "
            f"this is {recording.info['job']}"
        )
        yield gap(headline, [], f"to look at another, name its folder, such as {earlier[-1]}")
    for what in sorted({event["what"] for p in recording.processes for event in p.events["skipped"]}):
        yield gap(what, [])
    ranks = recording.ranks.values()
    if (
        not now.fatal
        and any(p.events["model"] and p.events["backward"] for p in ranks)
        and not any(p.steps for p in ranks)
    ):
        yield gap("replica drift was not judged: no update of the weights was seen", [])
    all_finished = not missing_ranks(recording) and all(p.state == "finished" for p in ranks)
    outcome = recording.info.get("outcome")
    if (outcome == "finished" or (outcome == "recorded" and all_finished)) and is_idle(recording):
        advice = (
            "no process called init_process_group: see that its arguments lead it to train"
            if ranks
            else "if it is written for torchrun, pass --nproc-per-node N"
        )
        yield gap("the script ended without starting a rank", [], advice)


def coverage(recording: Recording) -> dict[str, int | bool]:
    ranks = list(recording.ranks.values())
    finished = [sum(e.complete and bool(e.trained) for e in epochs_of(process)) for process in ranks]
    return {
        "steps": max((process.steps for process in ranks), default=0),
        "epochs": min(finished, default=0),
        "reached_end": bool(ranks)
        and not missing_ranks(recording)
        and not cut_ranks(recording)
        and all(p.state == "finished" for p in ranks),
    }


def verdict(recording: Recording, findings: list[Finding]) -> str:
    if errors_in(findings):
        return "faulty"
    states = {process.state for process in recording.ranks.values()}
    whole = recording.info.get("outcome") == "step-limit" or states == {"finished"}
    cut_short = (
        any(finding.kind == "timed-out" for finding in findings) or recording.info.get("outcome") == "failed"
    )
    unseen = not is_whole(recording) or is_idle(recording)
    return "ok" if whole and not cut_short and not unseen else "inconclusive"
