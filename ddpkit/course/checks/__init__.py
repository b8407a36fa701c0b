"""The exercise checks, in a file for each lesson. Each runs the learner's code and judges what it does."""

from collections.abc import Callable
from typing import Any

from ...records.errors import BadInput
from . import atomics, capstone, deadlocks, drift, hooks, printing, seeding, sharding, tour
from .judging import Grade, NotYet

CHECKS: dict[str, Callable[[Any, dict[str, Any]], Grade]] = {
    "global_mean": tour.global_mean,
    "average_gradients": tour.average_gradients,
    "seed_rank": seeding.seed_rank,
    "Noise": seeding.noise,
    "anyone": deadlocks.anyone,
    "pass_right": deadlocks.pass_right,
    "replicas_agree": drift.replicas_agree,
    "accumulate": drift.accumulate,
    "record_peak": hooks.record_peak,
    "Peek": hooks.peek,
    "steady_sum": atomics.steady_sum,
    "pixel_loss": atomics.pixel_loss,
    "epochs_of": sharding.epochs_of,
    "exact_accuracy": sharding.exact_accuracy,
    "script": capstone.script,
}


def grade(exercise: str, attempt: Any, **launch_options: Any) -> Grade:
    """Run an attempt at an exercise. Whatever it does wrong, the answer is "not yet" and not an error."""
    if exercise not in CHECKS:
        raise BadInput(f"there is no exercise {exercise!r}; the exercises are {', '.join(CHECKS)}")
    with printing.collected() as printed:
        result = _run_check(exercise, attempt, {"world_size": 2, **launch_options})
    result.printed = printed
    return result


def _run_check(exercise: str, attempt: Any, options: dict[str, Any]) -> Grade:
    try:
        return CHECKS[exercise](attempt, options)
    except NotYet as shortfall:
        return shortfall.grade
    except Exception as error:  # an attempt may raise or return anything
        return Grade(False, f"checking it raised {type(error).__name__}: {error}")
