"""The search for a remedy, on a made-up job whose records depend on the remedies that it is given."""

import itertools
from types import SimpleNamespace

import pytest
from journals import Journal, diagnosis_of, lines_of

from ddpkit.experiments.remedy import Inquiry, differing_pair

pytestmark = pytest.mark.fast
DRAWS_AT = {"random": 11, "numpy.random": 12}


class MadeUpLaboratory:
    """The job draws from two unseeded generators. Its batch depends only on what is in `matters`."""

    def __init__(self, matters, fails_when_seeded=False):
        self.matters, self.fails_when_seeded = matters, fails_when_seeded
        self.job = SimpleNamespace(settings=SimpleNamespace(level="steps"))
        self.purposes, self._numbers = [], itertools.count()
        self.repeats = [self.run(), self.run()]

    def run(self, purpose="", env=(), reseed=(), **settings):
        self.purposes.append(purpose)
        number = next(self._numbers)
        fixed = {generator for generator, _, _ in reseed} | set(env)
        states = {source: 0 if source in fixed else number for source in (*DRAWS_AT, "PYTHONHASHSEED", "pid")}

        def job(rank):
            journal = Journal(rank)
            for generator, line in DRAWS_AT.items():
                journal.write("draw", line, generator=generator, state=str(states[generator]))
            journal.passes(inputs=str([rank, *(states[source] for source in self.matters)]))
            journal.step("g", "w")
            return journal

        run = diagnosis_of(job)
        if reseed and self.fails_when_seeded:
            run.recording.info.outcome = "timed-out"
        return run

    def findings(self):
        return Inquiry(self, differing_pair(self.repeats)).findings()


def test_a_remedy_that_the_runs_agree_without_is_dropped():
    laboratory = MadeUpLaboratory(["numpy.random"])
    [finding] = laboratory.findings()
    assert finding.headline == "the runs differ because NumPy's global generator was never seeded"
    assert (finding.basis, lines_of(finding)) == ("confirmed", {DRAWS_AT["numpy.random"]})
    assert laboratory.purposes[-1] == "with NumPy's global generator seeded"


def test_generators_that_went_wrong_alike_share_a_finding():
    [finding] = MadeUpLaboratory(["random", "numpy.random"]).findings()
    assert finding.headline.endswith("Python's random module and NumPy's global generator were never seeded")


def test_two_causes_give_two_findings():
    findings = MadeUpLaboratory(["random", "PYTHONHASHSEED"]).findings()
    assert [(f.kind, f.basis) for f in findings] == [
        ("unseeded-rng", "confirmed"),
        ("hash-order", "confirmed"),
    ]


def test_an_unknown_cause_is_not_blamed_on_a_seed():
    [finding] = MadeUpLaboratory(["pid"]).findings()
    assert (finding.kind, finding.basis, "still differed" in str(finding)) == (
        "runs-differ",
        "observed",
        True,
    )


def test_a_rerun_that_timed_out_confirms_nothing_and_refutes_nothing():
    [finding] = MadeUpLaboratory(["random"], fails_when_seeded=True).findings()
    assert (finding.kind, finding.basis, "still differed" in str(finding)) == (
        "unseeded-rng",
        "observed",
        False,
    )
    assert "timed out, so no cause could be confirmed" in finding.notes[-1]
