"""The outcome of a check or a diagnosis, as Python, JSON and an exit status."""

from dataclasses import dataclass
from typing import Any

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

    def __repr__(self) -> str:
        return "\n\n".join([*map(str, self.findings), self.summary])

    def _repr_html_(self) -> str:
        from .views.results import check_html

        repeats = [run._recording for run in self.runs[: self.coverage["runs"]]]
        return check_html(self.verdict, self.summary, self.findings, repeats)
