"""What a detector answers. Finding nothing is a pass only if there was something to look at."""

from dataclasses import dataclass, field

from .finding import Finding


@dataclass
class Passed:
    evidence: str  # what the pass rests on, such as "after each of 40 steps"
    findings: list[Finding] = field(default_factory=list)  # notes only


@dataclass
class Failed:
    findings: list[Finding]
    broke_the_run: bool = False  # its first finding is why a rank then failed


@dataclass
class Skipped:
    reason: str
    findings: list[Finding] = field(default_factory=list)  # notes only


Outcome = Passed | Failed | Skipped
