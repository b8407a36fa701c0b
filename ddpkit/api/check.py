"""`check`: run a job, diagnose it, run it again, and find out why if the runs differ."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from ..diagnosis import single_run
from ..diagnosis.repeats import two_runs
from ..experiments.laboratory import Laboratory, is_whole
from ..experiments.remedy import Inquiry
from ..experiments.repeat import differing_pair, repeat
from ..experiments.shorten import Shortened, reach_the_end
from ..launching.guarding.guard import guarded
from ..launching.job import Job, one_of, whole_number
from ..launching.mistakes import refuse_if_mistyped
from ..launching.targets import function_job, job_for
from ..records.finding import Finding, errors_in
from ..records.kinds import accepted, named_kinds
from ..views.live import CheckView, check_view
from .run import Run
from .verdict import REHEARSAL_LIMITS, Report

DEFAULT_STEPS = 200
REHEARSED_GPUS = 2  # where the job does not say how many it wants
Target = Callable[..., Any] | str | os.PathLike[str] | Sequence[str]


def check(
    target: Target,
    *,
    repeats: int = 2,
    steps: int = DEFAULT_STEPS,
    on_cpu: bool = False,
    in_place: bool = False,
    verbose: bool = False,
    ignore: str | Sequence[str] = (),
    **launch_options: Any,
) -> Report:
    """Say why a function, a script or a launch command hangs, drifts or will not reproduce.

    The job runs `repeats` times, and more often if those runs differ. Each run ends after `steps`
    optimizer steps (0 for no limit), and the files that it changed are put back unless `in_place` is set.
    A script starts as under torchrun when `world_size` is given, and as under python when not; `args` is
    its command line. A command is a list of words, such as ["bash", "train.sh"].
    """
    options = Options(repeats, steps, on_cpu, in_place, verbose, ignore)
    job = prepare(target, options, launch_options)
    with check_view(verbose) as view:
        return investigate(job, options, view)


@dataclass
class Options:
    """What `check` takes beyond `launch`'s options."""

    repeats: int = 2
    steps: int = DEFAULT_STEPS
    on_cpu: bool = False
    in_place: bool = False
    verbose: bool = False
    ignore: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        self.repeats = whole_number("repeats", self.repeats, 1)
        self.steps = whole_number("steps", self.steps, 0)
        for name in ("on_cpu", "in_place", "verbose"):
            one_of(name, getattr(self, name), (False, True))
        self.ignore = named_kinds(self.ignore)


def prepare(target: Target, options: Options, launch_options: dict[str, Any]) -> Job:
    if isinstance(target, str | os.PathLike | Sequence):
        job = job_for(target, launch_options)
    elif options.on_cpu:
        job = function_job(target, {**launch_options, "device": "cpu", "backend": "gloo"})
    else:
        job = function_job(target, launch_options)
    job.settings.steps = options.steps
    job.settings.survey = job.settings.watches("steps")
    if options.on_cpu:
        job.settings.rehearsed_gpus = job.world_size or job.ranks_asked_for or REHEARSED_GPUS
    return job


def investigate(job: Job, options: Options, view: CheckView) -> Report:
    if options.in_place and options.repeats > 1:
        view.say(
            f"{job.info.target} will run {options.repeats} times, and more if the runs differ, with all "
            "its side effects, such as checkpoints. To run it once, pass --repeats 1 (repeats=1 in Python)."
        )
    with nullcontext() if options.in_place else guarded(view.say) as guard:
        laboratory = Laboratory(job, view, guard)
        repeats = repeat(laboratory, options.repeats)
        refuse_if_mistyped(job, repeats[0]._recording)
        findings = _findings_of(repeats)
        comparable = _compare(laboratory, repeats, findings)
        shortened = Shortened(needed=False)
        may_run_again = options.repeats > 1 or not options.in_place
        if may_run_again and is_whole(repeats[-1]):
            shortened = reach_the_end(laboratory, repeats[0])
        findings += shortened.findings
    telling = repeats[0] if is_whole(repeats[-1]) else repeats[-1]
    if telling._recording.info.rehearsal:
        findings.append(Finding("not-checked", "note", REHEARSAL_LIMITS))
    findings = [accepted(finding, options.ignore) for finding in findings]
    findings.sort(key=lambda finding: finding.severity != "error")
    verdict = single_run.verdict(telling._recording, findings)
    if verdict == "ok" and not comparable:
        verdict = "inconclusive"
    coverage = {**single_run.coverage(telling._recording), "runs": len(repeats)}
    if shortened.epochs:
        coverage["shortened_epochs"] = shortened.epochs
    report = Report(verdict, findings, laboratory.runs, coverage)
    report._why_no_epoch_ended = shortened.reason
    if guard:
        report.files = guard.changes
    return report


def _findings_of(repeats: list[Run]) -> list[Finding]:
    """The first run's, and any kind that only a later run showed."""
    findings = list(repeats[0].findings)
    for run in repeats[1:]:
        known = {(finding.kind, finding.severity) for finding in findings}
        findings += [finding for finding in run.findings if (finding.kind, finding.severity) not in known]
    return findings


def _compare(laboratory: Laboratory, repeats: list[Run], findings: list[Finding]) -> bool:
    """Add what the repeats show together. Return False if they differ and could not be expected to agree."""
    if len(repeats) < 2 or not is_whole(repeats[-1]):
        if repeats[-1]._recording.ranks and not errors_in(findings):
            reason = "the job ran only once" if is_whole(repeats[-1]) else "a run did not finish"
            findings.append(Finding("not-checked", "note", f"reproducibility was not checked: {reason}"))
        return True
    recordings = [run._recording for run in repeats]
    pair = differing_pair(recordings)
    difference = pair and two_runs.difference_in(*pair)
    if not pair or not difference:
        findings += two_runs.gaps(*recordings[:2])
        return True
    inquiry = Inquiry(laboratory, pair, difference, len(repeats))
    causes = inquiry.findings()
    if inquiry.pair is None and errors_in(causes):
        _fold_consequences(findings, causes[0], Run(inquiry.agreeing[0]))
    findings += causes
    return not inquiry.resumed


def _fold_consequences(findings: list[Finding], cause: Finding, remedied: Run) -> None:
    """An error that vanished with the remedy, such as a split drawn anew, is part of that cause."""
    remaining = {finding.kind for finding in remedied.findings}
    for finding in errors_in(findings):
        if finding.kind not in remaining:
            findings.remove(finding)
            cause.notes.append(f"as a result, {finding.headline}")
