"""What a check passed, failed and could not check. Finding nothing passes only what was really seen."""

from typing import NamedTuple

from ..diagnosis.single_run import is_idle
from ..records.finding import Finding, count, errors_in
from ..records.recording import Recording
from .text import steps_taken

RUNS_DIFFER = ("unseeded-rng", "hash-order", "nondeterministic-op", "graph-changed", "runs-differ")


class Row(NamedTuple):
    check: str
    status: str  # passed, failed or not checked
    detail: str


def checklist(repeats: list[Recording], findings: list[Finding], epochs: int) -> list[Row]:
    first = repeats[0]
    whole = all(run.info["outcome"] in ("finished", "step-limit") for run in repeats)
    broken = "" if whole else "a run did not finish"
    broken = broken or "no rank was started" * is_idle(first)
    alone = "there is only one rank" * (first.world_size < 2)
    steps = steps_taken(first)
    calls = max((len(process.calls) for process in first.ranks.values()), default=0)
    batches = max((len(process.events["batch"]) for process in first.ranks.values()), default=0)
    unloaded = "no DataLoader fed a training step" * (not (batches and steps))
    once = "the job ran only once" * (len(repeats) < 2)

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
            "no optimizer step was seen" * (not steps),
            noted("not-checked", "replica", "sharded"),
        ),
        row("Ranks train on different samples", ("data-overlap",), count(batches, "batch"), unloaded, alone),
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
            once,
            noted("runs-differ"),
        ),
    ]
    if not first.environment.get("gpu") or first.info.get("rehearsal"):
        risks = sum(finding.kind == "gpu-nondeterministic-op" for finding in findings)
        predicted = f"; {count(risks, 'risk')} predicted below" * bool(risks)
        rows.append(Row("Runs repeat on a GPU", "not checked", f"the job was not seen on one{predicted}"))
    return rows
