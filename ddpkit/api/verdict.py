"""The outcome of a check or a diagnosis, as Python, JSON and an exit status."""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..records import store
from ..records.errors import BadInput
from ..records.files import FileChanges
from ..records.finding import Finding, count, errors_in
from ..records.printable import printable
from ..views.checklist import Row, checklist
from .run import Run

JSON_FORMAT = 1
EXIT_STATUS = {"ok": 0, "faulty": 1, "inconclusive": 3}
BAD_USAGE = 2
CHECK_NAMES = {
    "No rank fails": "ranks",
    "Collectives pair up": "collectives",
    "Replicas hold the same weights": "replicas",
    "Ranks train on different samples": "data",
    "No shuffle repeats its order": "shuffle",
    "Runs repeat bit for bit": "repeat",
    "Runs repeat on a GPU": "gpu",
    "An epoch's end is reached": "epoch",
}
REHEARSAL_LIMITS = (
    "this was a rehearsal on the CPU: it cannot show CUDA's atomics and kernels, NCCL's own faults, "
    "GPU memory, or tensors on the wrong device"
)


@dataclass(repr=False)
class Report:
    """`coverage` says what the verdict rests on; `runs` holds every run made, the repeats first."""

    verdict: str
    findings: list[Finding]
    runs: list[Run]
    coverage: dict[str, Any]
    files: FileChanges = field(default_factory=FileChanges)
    _why_no_epoch_ended: str = ""

    @property
    def rows(self) -> list[Row]:
        repeats = [run._recording for run in self.runs[: self.coverage["runs"]]]
        # An error that has been folded into its cause still fails its own row.
        folded = [f for f in self.runs[0].findings if f.kind not in {kept.kind for kept in self.findings}]
        rows = checklist(repeats, self.findings + folded, self.coverage["epochs"])
        return [*rows, self._epoch_row()]

    def _epoch_row(self) -> Row:
        question = "An epoch's end is reached"
        if self.coverage["reached_end"]:
            return Row(question, "passed", "the job ran to its end")
        if self.coverage["epochs"]:
            return Row(question, "passed", count(self.coverage["epochs"], "epoch"))
        if self.coverage.get("shortened_epochs"):
            return Row(question, "passed", count(self.coverage["shortened_epochs"], "shortened epoch"))
        reason = f": {self._why_no_epoch_ended}" if self._why_no_epoch_ended else ""
        return Row(question, "not checked", f"no epoch's end was reached{reason}")

    @property
    def ok(self) -> bool:
        return self.verdict == "ok"

    @property
    def summary(self) -> str:
        """The verdict and what it covers, in a line."""
        covered, recording = self.coverage, self.runs[0]._recording
        errors = len(errors_in(self.findings))
        outcome = {"ok": "no fault found in", "faulty": f"{count(errors, 'error')} in"}.get(
            self.verdict, "no verdict from"
        )
        parts = [count(recording.world_size, "rank"), count(covered["steps"], "step")]
        if covered["epochs"]:
            parts.append(count(covered["epochs"], "epoch"))
        elif covered.get("shortened_epochs"):
            parts.append(count(covered["shortened_epochs"], "shortened epoch") + " in a further run")
        else:
            parts.append("no epoch ended")
        stopped = (
            "stopped at the step limit" if self.runs[0].outcome == "step-limit" else "did not reach the end"
        )
        parts.append("ran to the end" if covered["reached_end"] else stopped)
        parts += ["rehearsed on the CPU"] if recording.info.rehearsal else []
        return f"{self.verdict}: {outcome} {count(covered['runs'], 'run')} ({', '.join(parts)})"

    def to_dict(self) -> dict[str, Any]:
        """The JSON report."""
        recording = self.runs[0]._recording
        flags = next(iter(recording.ranks.values())).flags if recording.ranks else {}
        return {
            "format": JSON_FORMAT,
            "verdict": self.verdict,
            "findings": [finding.to_dict() for finding in self.findings],
            "checks": [{"name": CHECK_NAMES[row.check], **row._asdict()} for row in self.rows],
            "coverage": self.coverage,
            "files": asdict(self.files),
            "rehearsal": bool(recording.info.rehearsal),
            "environment": {
                **recording.environment,
                "backend": recording.backend,
                "world_size": recording.world_size,
                "flags": flags,
            },
        }

    def save_runs(self, folder: Path) -> None:
        """Save them as 1, 2, ..., in place of those that an earlier check saved there."""
        store.save_numbered([(run._recording, run.findings) for run in self.runs], folder)

    def __repr__(self) -> str:
        closing = printable("\n".join([*self.files.lines(), self.summary]))
        return "\n\n".join([*map(str, self.findings), closing])

    def _repr_html_(self) -> str:
        from ..views.results import check_html

        repeats = [run._recording for run in self.runs[: self.coverage["runs"]]]
        return check_html(self.verdict, self.summary, self.findings, repeats)


def check_writable(file: Path | None, script: Path | None = None) -> None:
    """Refuse before the job runs, so that its result is not lost afterwards."""
    if file is None:
        return
    if file.is_dir() or not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
        reason = "it is a folder" if file.is_dir() else "its folder is missing or read-only"
        raise BadInput(f"cannot write {file}: {reason}")
    if file.suffix == ".py" or (script and file.resolve() == script.resolve()):
        raise BadInput(f"will not write over the script {file}; name a file for the output")
