"""Plain-text summaries, for terminals and as a notebook's fallback."""

from typing import Any

from ..records.finding import Finding, count
from ..records.recording import Recording

OUTCOMES = {"step-limit": "stopped at the step limit", "timed-out": "timed out"}


def run_title(recording: Recording) -> str:
    info = recording.info
    placement = info.get("placement") or recording.backend or "no process group"
    outcome = OUTCOMES.get(info.get("outcome", ""), info.get("outcome"))
    took = f" after {info['seconds']:.1f} s" if "seconds" in info else ""
    return f"{info.get('target', 'job')}: {count(recording.world_size, 'rank')}, {placement}, {outcome}{took}"


def run_summary(recording: Recording, findings: list[Finding]) -> str:
    return "\n".join([run_title(recording), *map(str, findings)])


def comparison_summary(difference: Any, findings: list[Finding]) -> str:
    verdict = f"the runs differ {difference}" if difference else "the runs are bit-identical"
    return "\n".join([verdict, *map(str, findings)])
