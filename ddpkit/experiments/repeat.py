"""Running a job several times as it is, and finding two runs that differ."""

from ..api.run import Run
from ..diagnosis.repeats.differences import first_difference
from ..diagnosis.repeats.two_runs import difference_in
from ..records.recording import Recording
from .laboratory import Laboratory, is_whole

Pair = tuple[Recording, Recording]


def repeat(laboratory: Laboratory, times: int) -> list[Run]:
    """The repeats. They end early with a run that broke down."""
    runs: list[Run] = []
    while len(runs) < times and all(map(is_whole, runs)):
        started_with_caches = laboratory.has_caches
        run = laboratory.run(compared_with=runs, runs_to_come=times - len(runs) - 1)
        if started_with_caches and (not is_whole(run) or difference_in(runs[0]._recording, run._recording)):
            # Building a cache may draw random numbers that reading it does not, so rule that out first.
            laboratory.forget_caches_and(run)
        else:
            runs.append(run)
    return runs


def differing_pair(recordings: list[Recording]) -> Pair | None:
    """The first run and one that differs from it: in training if any does, else in what it printed."""
    pairs = [(recordings[0], other) for other in recordings[1:]]
    for differ in (first_difference, difference_in):
        for pair in pairs:
            if differ(*pair):
                return pair
    return None
