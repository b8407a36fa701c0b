"""What `check` takes beyond `launch`'s options, and the job that they make of a target."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..launching.job import Job, one_of, whole_number
from ..launching.targets import function_job, job_for
from ..records.accepting import named_kinds

DEFAULT_STEPS = 200
REHEARSED_GPUS = 2  # where the job does not say how many it wants
Target = Callable[..., Any] | str | os.PathLike[str] | Sequence[str]


@dataclass
class Options:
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
