"""`check`: run a job, diagnose it, run it again, and find out why if the runs differ."""

import os
from collections.abc import Callable
from typing import Any

from .diagnosis import single_run, two_runs
from .experiments.laboratory import Laboratory
from .experiments.remedy import Inquiry, difference_in, differing_pair
from .launching.job import Job, one_of, whole_number
from .launching.supervisor import run_job
from .launching.targets import function_job, script_job
from .records.finding import Finding, errors_in
from .run import Run
from .verdicts import REHEARSAL_LIMITS, Report
from .views.live import CheckView, check_view

DEFAULT_STEPS = 200
Target = Callable[..., Any] | str | os.PathLike[str]


def check(
    target: Target,
    *,
    repeats: int = 2,
    steps: int = DEFAULT_STEPS,
    on_cpu: bool = False,
    **launch_options: Any,
) -> Report:
    """Say why a function or a script hangs, drifts or will not reproduce.

    The job runs `repeats` times, and more often if those runs differ, side effects and all. Each run
    ends after `steps` optimizer steps (0 for no limit). A script starts as under torchrun when
    `world_size` is given, and as under python when not; `args` is its command line.
    """
    job = prepare(target, repeats, steps, on_cpu, launch_options)
    with check_view() as view:
        return investigate(job, repeats, view)


def prepare(target: Target, repeats: int, steps: int, on_cpu: bool, options: dict[str, Any]) -> Job:
    whole_number("repeats", repeats, 1)
    one_of("on_cpu", on_cpu, (False, True))
    if isinstance(target, str | os.PathLike):
        job = script_job(target, options)
    else:
        job = function_job(target, {**options, "device": "cpu", "backend": "gloo"} if on_cpu else options)
    job.settings.steps = whole_number("steps", steps, 0)
    job.settings.survey = job.settings.watches("steps")
    job.settings.rehearsed_gpus = (job.world_size or 2) if on_cpu else 0
    return job


def investigate(job: Job, repeats: int, view: CheckView) -> Report:
    def start(variant: Job, purpose: str) -> Run:
        view.begin(f"run {len(laboratory.runs) + 1}{purpose and ', ' + purpose}")
        run = Run(run_job(variant, view.update))
        if run.outcome == "interrupted":
            view.interrupted(run.findings)
            raise KeyboardInterrupt
        return run

    if repeats > 1:
        view.say(
            f"{job.info['target']} will run {repeats} times, and more if the runs differ, "
            "with all its side effects, "
            "such as checkpoints. To run it once, pass --repeats 1 (repeats=1 in Python)."
        )
    laboratory = Laboratory(job, start)
    for _ in range(repeats):
        run = laboratory.run(compared_with=laboratory.runs)
        if run.outcome not in ("finished", "step-limit") or not run._recording.ranks:
            return _report(laboratory, run, [], "a run did not finish" if run._recording.ranks else "")
    if repeats == 1:
        return _report(laboratory, run, [], "the job ran only once")
    recordings = [run._recording for run in laboratory.runs]
    pair = differing_pair(recordings)
    difference = pair and difference_in(*pair)
    if not pair or not difference:
        return _report(laboratory, laboratory.runs[0], two_runs.gaps(*recordings[:2]), "")
    inquiry = Inquiry(laboratory, pair, difference, repeats)
    causes = inquiry.findings()
    report = _report(laboratory, laboratory.runs[0], causes, "", compared=repeats)
    if inquiry.pair is None:
        _fold_consequences(report, causes[0], Run(inquiry.agreeing[0]))
    elif report.ok and inquiry.resumed:
        report.verdict = "inconclusive"
    return report


def _report(
    laboratory: Laboratory, run: Run, more: list[Finding], unrepeated: str, compared: int = 0
) -> Report:
    recording = run._recording
    findings = [*run.findings, *more]
    if unrepeated and not errors_in(findings):
        findings.append(Finding("not-checked", "note", f"reproducibility was not checked: {unrepeated}"))
    if recording.info["rehearsal"]:
        findings.append(Finding("not-checked", "note", REHEARSAL_LIMITS))
    findings.sort(key=lambda finding: finding.severity != "error")
    coverage = {**single_run.coverage(recording), "runs": compared or len(laboratory.runs)}
    return Report(single_run.verdict(recording, findings), findings, laboratory.runs, coverage)


def _fold_consequences(report: Report, cause: Finding, remedied: Run) -> None:
    """An error that vanished with the remedy, such as a split drawn anew, is part of that cause."""
    remaining = {finding.kind for finding in remedied.findings}
    for finding in errors_in(report.runs[0].findings):
        if finding.kind not in remaining:
            report.findings.remove(finding)
            cause.notes.append(f"as a result, {finding.headline}")
