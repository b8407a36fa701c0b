"""`ddpkit diagnose`: the findings of runs that were recorded or saved earlier."""

from pathlib import Path

from ..api.compare import compare
from ..api.run import load
from ..api.verdict import Report
from ..diagnosis import single_run, wholeness


def diagnose_folders(folder: Path, other: Path | None) -> Report:
    runs = [load(path) for path in (folder, other) if path]
    found = [finding for run in runs for finding in (*run.findings, *wholeness.gaps_in_saved(run._recording))]
    comparison = compare(*runs) if other else None
    if comparison:
        found += comparison.findings
    findings = list({finding.headline: finding for finding in found}.values())
    findings.sort(key=lambda finding: finding.severity != "error")
    verdicts = {single_run.verdict(run._recording, findings) for run in runs}
    verdict = verdicts.pop() if len(verdicts) == 1 else "inconclusive"
    if verdict == "ok" and comparison and not comparison.compared:
        verdict = "inconclusive"
    return Report(verdict, findings, runs, {**single_run.coverage(runs[0]._recording), "runs": len(runs)})
