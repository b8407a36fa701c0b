"""Each optimizer step: the weights going in, the gradients, the settings and the weights coming out."""

import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from ..records.calls import Site
from . import environment, generators, lifecycle, models, operations, sites
from .fingerprint import fingerprint_of, fingerprints
from .journal import journal
from .patching import Observation, observe
from .settings import settings

STEPS_BETWEEN_LOOKS = 16  # for draws: a generator that has moved stays moved, and the end looks too


@dataclass
class Watched:
    site: Site = ()
    scheduler: Site = ()
    id: int = 0
    members: list[int] = field(default_factory=list)
    after: str = ""


_optimizers: weakref.WeakKeyDictionary[Optimizer, Watched] = weakref.WeakKeyDictionary()
_observed_classes: weakref.WeakSet[type] = weakref.WeakSet()
_stepping = False
_taken = 0
after_step: list[Callable[[], None]] = []


def install() -> None:
    observe(Optimizer, "__init__", _on_create)
    for scheduler in (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau):
        observe(scheduler, "step", _on_schedule)


def _on_create(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Observation:
    yield
    _optimizers[optimizer] = Watched(sites.here())
    if type(optimizer) not in _observed_classes:
        _observed_classes.add(type(optimizer))
        observe(type(optimizer), "step", _on_step)


def _on_schedule(scheduler: Any, *args: Any, **kwargs: Any) -> Observation:
    if scheduler.optimizer in _optimizers:
        _optimizers[scheduler.optimizer].scheduler = sites.here()
    yield


def _on_step(optimizer: Optimizer, closure: Any = None, *args: Any, **kwargs: Any) -> Observation:
    global _stepping
    if _stepping:  # an optimizer inside another, as in ZeroRedundancyOptimizer
        return
    site = sites.here()
    stop_at_limit(site)
    watched = _optimizers.setdefault(optimizer, Watched())
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    _describe(optimizer, watched, parameters)
    hashed = parameters if settings.watches("steps") else []
    before = "".join(fingerprints(hashed))
    grads = "" if closure else _gradients(hashed)
    step: dict[str, Any] = {"settings": _settings(optimizer), "state": _state_sample(optimizer, hashed)}
    _stepping = True
    try:
        yield
    finally:
        _stepping = False
    if before != watched.after:
        step["before"] = before
    watched.after = "".join(fingerprints(hashed))
    step.update(grads=grads or _gradients(hashed), after=watched.after, scheduler=watched.scheduler)
    write_step(optimizer=watched.id, site=site, time=time.time(), **step)


def has_optimizer() -> bool:
    """Whether the job has made one, even if it is gone by now."""
    return bool(_observed_classes)


def stop_at_limit(site: Site) -> None:
    """Called as a step begins, so that a script of exactly that many steps reaches its end."""
    if settings.steps and _taken >= settings.steps:
        lifecycle.park(site)


def write_step(**step: Any) -> None:
    global _taken
    if _taken == 0:
        environment.write_flags()
    if _taken % STEPS_BETWEEN_LOOKS == 0 or settings.trace:
        generators.look_for_draws()
    operations.flush()
    journal.write("step", **step)
    _taken += 1
    for follow in after_step:
        follow()


def define_optimizer(kind: str, parameters: list[torch.Tensor], site: Site) -> int:
    described = [
        {
            "name": name or f"parameter {place}",
            "in_module": name is not None,
            "shape": list(parameter.shape),
            "model": models.manager_of(parameter),
        }
        for place, (name, parameter) in enumerate(zip(models.names_of(parameters), parameters))
    ]
    return journal.define_once("optimizer", type=kind, parameters=described, site=site)


def _describe(optimizer: Optimizer, watched: Watched, parameters: list[torch.Tensor]) -> None:
    members = list(map(id, parameters))
    if members != watched.members:
        watched.id = define_optimizer(type(optimizer).__name__, parameters, watched.site)
        watched.members, watched.after = members, ""


def _gradients(parameters: list[torch.Tensor]) -> str:
    return "".join(fingerprints(parameter.grad for parameter in parameters))


def _settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """The numbers in each parameter group, such as the learning rate."""
    return [
        {
            name: value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
            for name, value in group.items()
            if name != "params"
            and isinstance(value, int | float | tuple | torch.Tensor)
            and value is not False
        }
        for group in optimizer.param_groups
    ]


def _state_sample(optimizer: Optimizer, parameters: list[torch.Tensor]) -> str:
    """The state of the smallest parameter stands for all: it costs nothing and parts with the rest."""
    return fingerprint_of(optimizer.state.get(min(parameters, key=torch.numel))) if parameters else ""
