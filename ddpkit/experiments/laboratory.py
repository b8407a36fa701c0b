"""Running one job again and again, each time with whatever change an experiment asks for."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..launching.job import Job
from ..run import Run


@dataclass
class Laboratory:
    """Keeps every run that it makes."""

    job: Job
    start: Callable[[Job, str], Run]  # runs a job, given a word on why
    runs: list[Run] = field(default_factory=list)

    def run(
        self,
        purpose: str = "",
        *,
        compared_with: Sequence[Run] = (),
        env: Mapping[str, str] | None = None,
        **settings: Any,
    ) -> Run:
        """Run the job with these `settings` changed, and with no hash seed of the runs in `compared_with`."""
        self._let_the_clock_move()
        variant = dataclasses.replace(
            self.job,
            settings=dataclasses.replace(self.job.settings, **settings),
            env={**self.job.env, **(env or {})},
            spent_seeds=frozenset(seed for run in compared_with for seed in run.hash_seeds),
        )
        run = self.start(variant, purpose)
        self.runs.append(run)
        return run

    def _let_the_clock_move(self) -> None:
        """Two fast runs could fall in one second, and hide a seed taken from int(time.time())."""
        processes = self.runs[-1]._recording.processes if self.runs else []
        seeded = [event["time"] for process in processes for event in process.events["seed"]]
        time.sleep(max(0, math.ceil(max(seeded, default=0)) - time.time()))
