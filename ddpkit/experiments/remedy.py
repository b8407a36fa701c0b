"""Finding out why runs differ, by rerunning the job with one remedy after another applied from outside."""

import math
from dataclasses import dataclass, field

from ..api.run import Run
from ..diagnosis.passes import where
from ..diagnosis.repeats import randomness, two_runs
from ..diagnosis.repeats.differences import TRAINING_STAGES, Difference
from ..diagnosis.repeats.first_op import DifferingOp
from ..diagnosis.repeats.randomness import Suspect
from ..diagnosis.repeats.two_runs import difference_in
from ..records.events import Read
from ..records.finding import Finding, Location, count, errors_in
from ..records.recording import Recording
from ..views.text import outcome_of
from .laboratory import Laboratory, is_whole
from .repeat import Pair, differing_pair

MOST_REMEDIES = 8
TRIES_FOR_A_RACE = 3


class RunFailed(Exception):
    """A rerun did not reach the end, so it can be compared with nothing."""


@dataclass
class Remedy:
    """One of three: a generator to seed, an op to make deterministic, or else the hash seed to fix."""

    shown_by: Pair
    suspect: Suspect | None = None
    op: DifferingOp | None = None
    entered_at: list[Location] = field(default_factory=list)  # where hash order reached the job

    @property
    def fixes_hash_seed(self) -> bool:
        return not (self.suspect or self.op)

    def __str__(self) -> str:
        if self.suspect:
            return f"{randomness.GENERATORS[self.suspect.generator][0]} seeded"
        return "deterministic algorithms on" if self.op else "the hash seed fixed"


class Inquiry:
    """Add remedies until the runs agree, then take away each one that they agree without."""

    def __init__(self, laboratory: Laboratory, pair: Pair, difference: Difference, repeats: int) -> None:
        self.laboratory, self.difference, self.repeats = laboratory, difference, max(2, repeats)
        self.original = pair
        self.pair: Pair | None = pair  # two runs that still differ under the remedies
        self.remedies: list[Remedy] = []
        self.agreeing: list[Recording] = []
        self.trains = any(process.steps for process in pair[0].ranks.values())
        self.resumed = self._read_its_own_file()

    def findings(self) -> list[Finding]:
        if self.resumed:
            return [self.resumed]
        try:
            while (
                self.pair and len(self.remedies) < MOST_REMEDIES and (remedy := self._next_remedy(self.pair))
            ):
                self.remedies.append(remedy)
                self.pair = self._try(self.remedies)
            for remedy in self.remedies[:-1] if self.pair is None else ():
                fewer = [other for other in self.remedies if other is not remedy]
                self.remedies = self.remedies if self._try(fewer) else fewer
        except RunFailed as failure:
            if self.pair:  # otherwise the remedies are proved, and only one too many may be named
                return self._graded([self._unconfirmed(str(failure))])
        return self._graded(self._conclusions())

    def _unconfirmed(self, why: str) -> Finding:
        """What the two runs show by themselves."""
        finding = two_runs.findings_for(*self.original, two_runs.contrast(*self.original))[0]
        finding.notes.append(f"{why}, so no cause could be confirmed")
        return finding

    def _graded(self, findings: list[Finding]) -> list[Finding]:
        """A draw that only picks which sample is shown does the training no harm."""
        if self.trains and self.difference.stage == "printed output":
            for finding in errors_in(findings):
                finding.severity = "note"
                finding.notes.append("only what is printed differs: the training was identical")
        return findings

    def _record(
        self, purpose: str, remedies: list[Remedy], times: int, *, ops: bool = False
    ) -> list[Recording]:
        pins_hash_seed = any(remedy.fixes_hash_seed for remedy in remedies)
        runs: list[Run] = []
        for _ in range(times):
            run = self.laboratory.run(
                purpose,
                compared_with=runs,
                runs_to_come=times - len(runs) - 1,
                env={"PYTHONHASHSEED": "0"} if pins_hash_seed else {},
                level="ops" if ops else self.laboratory.job.settings.level,
                trace=True,
                reseed=[remedy.suspect.key for remedy in remedies if remedy.suspect],
                deterministic=any(remedy.op for remedy in remedies),
            )
            if not is_whole(run):
                raise RunFailed(f"the rerun {purpose} {outcome_of(run._recording)}")
            runs.append(run)
        return [run._recording for run in runs]

    def _try(self, remedies: list[Remedy]) -> Pair | None:
        """Return two runs that still differ, if there are any."""
        # A race can agree by luck, and so can a rounded time that was printed.
        times = self.repeats + (any(r.op for r in remedies) or self.difference.stage == "printed output")
        recordings = self._record("with " + " and ".join(map(str, remedies)), remedies, times)
        pair = differing_pair(recordings)
        # Once training agrees, a stray difference in what is printed or logged is another matter.
        left = pair and difference_in(*pair)
        if left and (left.stage in TRAINING_STAGES or self.difference.stage not in TRAINING_STAGES):
            return pair
        self.agreeing = recordings
        return None

    def _next_remedy(self, pair: Pair) -> Remedy | None:
        tried = [remedy.suspect.key for remedy in self.remedies if remedy.suspect]
        hash_tried = any(remedy.fixes_hash_seed for remedy in self.remedies)
        for suspect in randomness.suspects(*pair, unsure=True):
            if suspect.key not in tried:
                if suspect.reason == "varying" and not hash_tried:  # as with seed = hash(name)
                    return Remedy(pair, entered_at=suspect.owner.locate(suspect.draw.seeded_at, 2))
                if not suspect.draw.site:
                    [traced] = self._record("to find the line that draws", self.remedies, 1)
                    suspect = randomness.with_its_line(suspect, traced)
                return Remedy(pair, suspect=suspect)
        for _ in range(TRIES_FOR_A_RACE):
            a, b = self._record("watching every op", self.remedies, 2, ops=True)
            if difference_in(a, b):
                self.pair, op = (a, b), two_runs.contrast(a, b).op
                if op and op.is_nondeterministic:
                    return None if any(remedy.op for remedy in self.remedies) else Remedy((a, b), op=op)
                entered_at = op.process.locate(op.op.site) if op else []
                return None if hash_tried else Remedy((a, b), entered_at=entered_at)
        return None

    def _read_its_own_file(self) -> Finding | None:
        """Only with --in-place can a run find what the one before it wrote."""
        if self.laboratory.guard:
            return None
        second = self.original[1]
        began = min(process.start.time for process in second.processes)
        reads = [(process, read) for process in second.processes for read in process.all(Read)]
        reads = [(process, read) for process, read in reads if read.written < began]
        if not reads or self.difference.stage == "printed output":
            return None
        process, read = reads[0]
        finding = Finding(
            "runs-differ",
            "note",
            f"the second run read {read.path}, which the first run wrote, "
            "so the two cannot be expected to agree",
            locations=process.locate(read.site),
            notes=[f"it was opened at {where(read.site)}"],
            help=("leave out --in-place, so that each run starts from the same files"),
        )
        two_runs.describe_start(finding, self.difference)
        finding.notes.append(f"the runs first differ {self.difference}")
        return finding

    def _conclusions(self) -> list[Finding]:
        if self.pair is None:
            findings = self._name(self.remedies)
            proof = (
                f"with {' and '.join(map(str, self.remedies))} from outside, "
                f"{count(len(self.agreeing), 'run')} agreed bit for bit"
            )
            for finding in findings:
                finding.basis = "confirmed"
                finding.notes.append(proof)
            return findings
        left = two_runs.contrast(*self.pair).difference or difference_in(*self.pair) or self.difference
        findings = self._name([remedy for remedy in self.remedies if self._helped(remedy, left)])
        if any(finding.kind == "nondeterministic-op" for finding in findings):
            findings[-1].notes.append("the runs still differed with deterministic algorithms on")
            return findings
        rest = two_runs.unexplained(
            left, "look for a clock, a process id, a file listing or another library's generator"
        )
        two_runs.describe_start(rest, left)
        rest.notes += [f"they still differed with {' and '.join(map(str, self.remedies))}"] * bool(
            self.remedies
        )
        if left.stage == "printed output" or (self.trains and left.stage not in TRAINING_STAGES):
            rest.severity = "note"  # as likely a time or an id as anything that matters
            rest.notes += ["the weights, batches and gradients were identical"] * self.trains
        return findings + [rest] * (left.stage != "printed output" or not self.trains)

    def _helped(self, remedy: Remedy, left: Difference) -> bool:
        """With no proof to be had, keep what was seen directly, or what put the first difference off."""
        before = difference_in(*remedy.shown_by)
        later = [r.shown_by for r in self.remedies[self.remedies.index(remedy) + 1 :]]
        after = difference_in(*later[0]) if later else left
        if remedy.op or before is None or after is None:
            return remedy.op is not None
        if before.stage == after.stage == "printed output":
            return len(after.names) < len(before.names)
        return before.stage != after.stage and (before.step or 0) <= (
            math.inf if after.step is None else after.step
        )

    def _name(self, remedies: list[Remedy]) -> list[Finding]:
        findings: dict[str, Finding] = {}
        for remedy in remedies:
            if remedy.suspect:
                reason = remedy.suspect.reason
                alike = [r.suspect for r in remedies if r.suspect and r.suspect.reason == reason]
                key, finding = reason, randomness.unseeded(alike)
            elif remedy.op:
                key, finding = "op", two_runs.nondeterministic(remedy.op)
            else:
                key, finding = "hash", randomness.hash_order(*remedy.shown_by, remedy.entered_at)
            if key not in findings:
                two_runs.describe_start(
                    findings.setdefault(key, finding), difference_in(*remedy.shown_by) or self.difference
                )
        return list(findings.values())
