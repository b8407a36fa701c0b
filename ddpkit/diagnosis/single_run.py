"""Everything that one run's record shows. A live job and a saved one go through the same code."""

import importlib
from dataclasses import dataclass

from ..records.accepting import accepted, is_accepted
from ..records.finding import Finding, distinct, errors_first, errors_in
from ..records.kinds import KINDS, Kind
from ..records.outcomes import Failed, Outcome
from ..records.recording import Recording
from .hangs.standing import standing
from .observed import Observed


@dataclass
class Diagnosis:
    recording: Recording
    outcomes: dict[Kind, Outcome]
    findings: list[Finding]  # one for each cause, errors first


def diagnose(recording: Recording) -> Diagnosis:
    run = Observed(recording, standing(recording))
    outcomes: dict[Kind, Outcome] = {}
    for kind in KINDS.values():
        if kind.in_one_run:
            detector = importlib.import_module(f".{kind.file}", __package__)
            outcomes[kind] = detector.detect(run)
    found = distinct(finding for outcome in outcomes.values() for finding in outcome.findings)
    root = _root_of_breakdown(run, outcomes)
    findings = [accepted(finding) for finding in _causes_among(found, root)]
    return Diagnosis(recording, outcomes, errors_first(findings))


def _root_of_breakdown(run: Observed, outcomes: dict[Kind, Outcome]) -> Finding | None:
    if not run.broke_down:
        return None
    failures = [outcome for outcome in outcomes.values() if isinstance(outcome, Failed)]
    roots = [failure.findings[0] for failure in failures if failure.broke_the_run]
    unaccepted = (root for root in roots if not is_accepted(accepted(root)))  # else the crash would be hidden
    return next(unaccepted, run.standing.fatal)


def _causes_among(findings: list[Finding], root: Finding | None) -> list[Finding]:
    """An error that follows from another becomes a note on it."""
    causes = list(findings)
    for error in errors_in(findings):
        cause = _cause_of(error, causes, root)
        if cause:
            cause.notes.append(f"also seen: {error.headline}")
            causes.remove(error)
    return causes


def _cause_of(error: Finding, findings: list[Finding], root: Finding | None) -> Finding | None:
    if root:  # what a broken job does is mostly a consequence
        return None if error is root else root
    for other in errors_in(findings):
        came_first = (other.step or 0) <= (error.step or 0)
        if came_first and KINDS[error.kind] in KINDS[other.kind].explains:
            return other
    return None
