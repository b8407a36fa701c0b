"""The state of every generator after each step: the global ones, and the objects in the user's variables."""

import random
import sys
from types import FrameType
from typing import Any

import torch

from .. import datasets, generators, sites, steps
from ..fingerprint import fingerprint_of, is_capturing, unobserved
from ..journal import journal
from ..settings import settings

GLOBAL_GENERATORS = (generators.TORCH, generators.CUDA, generators.NUMPY, generators.PYTHON)
DEEPEST = 3  # attributes to follow, as in `self.loader.dataset.rng`

_followed: dict[str, Any] = {}


def install() -> None:
    steps.after_step.append(_write_states)


def _write_states() -> None:
    if is_capturing():
        return
    if not _followed:
        _followed.update({name: name for name in GLOBAL_GENERATORS})
        _followed.update(_objects_in_reach())
    journal.write("generators", states={name: _state_of(one) for name, one in _followed.items()})


def _state_of(generator: Any) -> str:
    if generator == generators.CUDA and not settings.rehearsed_gpus and torch.cuda.is_initialized():
        with unobserved():
            return fingerprint_of(torch.cuda.get_rng_state())
    return generators.state_of(generator)


def _objects_in_reach() -> dict[str, Any]:
    """Each under the shortest name that the user's code has for it."""
    found: list[tuple[str, Any]] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if sites.is_user_file(frame.f_code.co_filename):
            for name, value in [*frame.f_locals.items(), *frame.f_globals.items()]:
                found += datasets.generators_in(value, name, DEEPEST)
        frame = frame.f_back
    named: dict[int, tuple[str, Any]] = {}
    for name, generator in sorted(found, key=lambda pair: (len(pair[0]), pair[0])):
        if not isinstance(generator, random.SystemRandom):  # it has no state
            named.setdefault(id(generator), (f"`{name}`", generator))
    return dict(named.values())
