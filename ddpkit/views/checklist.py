"""What a check passed, failed and could not check. Finding nothing passes only what was really seen."""

from typing import NamedTuple

from ..diagnosis.data import overlap as sharding
from ..diagnosis.epochs import epochs_of
from ..diagnosis.repeats.likeness import likeness
from ..diagnosis.replicas.drift import NOT_JUDGED
from ..diagnosis.single_run import is_idle
from ..diagnosis.wholeness import unrecorded_ranks
from ..records.finding import Finding, count, errors_in
from ..records.recording import Recording
from .text import steps_taken

RUNS_DIFFER = ("unseeded-rng", "hash-order", "nondeterministic-op", "graph-changed", "runs-differ")


class Row(NamedTuple):
    check: str
    status: str  # passed, failed or not checked
    detail: str


def _why_nothing_passes(repeats: list[Recording]) -> str:
    if any(run.info.outcome not in ("finished", "step-limit", "recorded") for run in repeats):
        return "a run did not finish"
    if is_idle(repeats[0]):
        return "no rank was started"
    if repeats[0].info.watch == "off":
        return "nothing was watched"
    if any(map(unrecorded_ranks, repeats)):
        return "the record of a run is not whole"
    return ""


def checklist(repeats: list[Recording], findings: list[Finding], epochs: int) -> list[Row]:
    first = repeats[0]
    broken = _why_nothing_passes(repeats)
    alone = "there is only one rank" if first.world_size < 2 else ""
    unhashed = "only collectives were watched" if first.info.watch == "collectives" else ""
    steps = steps_taken(first)
    calls = max((len(process.calls) for process in first.ranks.values()), default=0)
    data = sharding.evidence(first.ranks)
    loaded = any(epoch.trained for process in first.ranks.values() for epoch in epochs_of(process))
    unloaded = "" if loaded else "no DataLoader fed a training step"
    uncompared = likeness(first, repeats[1]).doubt if repeats[1:] else "the job ran only once"

    def noted(kind: str, *words: str) -> str:
        notes = (f.headline for f in findings if f.kind == kind and f.severity == "note")
        return next((note for note in notes if not words or any(word in note for word in words)), "")

    def row(check: str, kinds: tuple[str, ...], evidence: str, *obstacles: str) -> Row:
        if failed := [finding.kind for finding in errors_in(findings) if finding.kind in kinds]:
            return Row(check, "failed", ", ".join(dict.fromkeys(failed)))
        obstacle = next(filter(None, (broken, *obstacles)), "")
        return Row(check, "not checked" if obstacle else "passed", obstacle or evidence)

    rows = [
        row("No rank fails", ("rank-failed",), count(first.world_size, "rank")),
        row("Collectives pair up", ("collective-mismatch",), count(calls, "call"), alone),
        row(
            "Replicas hold the same weights",
            ("replica-drift",),
            f"after each of {count(steps, 'step')}",
            alone,
            unhashed,
            "" if steps else "no optimizer step was seen",
            noted("not-checked", NOT_JUDGED),
        ),
        row("Ranks train on different samples", ("data-overlap",), data.seen, alone, unhashed, data.obstacle),
        row(
            "No shuffle repeats its order",
            ("stale-shuffle",),
            count(epochs, "epoch"),
            unloaded,
            "fewer than two epochs ended" * (epochs < 2),
        ),
        row(
            "Runs repeat bit for bit",
            RUNS_DIFFER,
            count(len(repeats), "run"),
            uncompared,
            noted("runs-differ"),
        ),
    ]
    if not first.environment.get("gpu") or first.info.rehearsal:
        risks = sum(finding.kind == "gpu-nondeterministic-op" for finding in findings)
        predicted = f"; {count(risks, 'risk')} predicted below" * bool(risks)
        rows.append(Row("Runs repeat on a GPU", "not checked", f"the job was not seen on one{predicted}"))
    return rows
