"""The outcome of a check or a diagnosis, as Python, JSON and an exit status."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .records import store
from .records.errors import BadInput
from .records.finding import Finding, count, errors_in
from .run import Run

JSON_FORMAT = 1
EXIT_STATUS = {"ok": 0, "faulty": 1, "inconclusive": 3}
BAD_USAGE = 2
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
        parts.append(count(covered["epochs"], "epoch") if covered["epochs"] else "no epoch ended")
        stopped = (
            "stopped at the step limit" if self.runs[0].outcome == "step-limit" else "did not reach the end"
        )
        parts.append("ran to the end" if covered["reached_end"] else stopped)
        parts += ["rehearsed on the CPU"] if recording.info.get("rehearsal") else []
        return f"{self.verdict}: {outcome} {count(covered['runs'], 'run')} ({', '.join(parts)})"

    def to_dict(self) -> dict[str, Any]:
        """The JSON report."""
        recording = self.runs[0]._recording
        flags = next(iter(recording.ranks.values())).flags if recording.ranks else {}
        return {
            "format": JSON_FORMAT,
            "verdict": self.verdict,
            "findings": [finding.to_dict() for finding in self.findings],
            "coverage": self.coverage,
            "rehearsal": bool(recording.info.get("rehearsal")),
            "environment": {
                **recording.environment,
                "backend": recording.backend,
                "world_size": recording.world_size,
                "flags": flags,
            },
        }

    def save_runs(self, folder: Path) -> None:
        """Save them as 1, 2, ..., in place of those that an earlier check saved there."""
        earlier = store.numbered_runs(folder)
        for number, run in enumerate(self.runs, 1):
            run.save(folder / str(number))
        for stale in (path for path in earlier if int(path.name) > len(self.runs)):
            shutil.rmtree(stale)

    def __repr__(self) -> str:
        return "\n\n".join([*map(str, self.findings), self.summary])

    def _repr_html_(self) -> str:
        from .views.results import check_html

        repeats = [run._recording for run in self.runs[: self.coverage["runs"]]]
        return check_html(self.verdict, self.summary, self.findings, repeats)


def check_writable(file: Path | None, script: str = "") -> None:
    """Refuse before the job runs, so that its result is not lost afterwards."""
    if file is None:
        return
    if file.is_dir() or not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
        reason = "it is a folder" if file.is_dir() else "its folder is missing or read-only"
        raise BadInput(f"cannot write {file}: {reason}")
    if file.suffix == ".py" or file.resolve() == Path(script).resolve():
        raise BadInput(f"will not write over the script {file}; name a file for the output")
