"""At each optimizer step, the ranks put their gradient on the shelf, and the single rank compares its own."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .. import lifecycle, models, sites
from ..journal import journal
from ..patching import Observation, observe
from ..settings import settings
from . import calls, feeds, layers, loss, shelf, weights

CLIPPINGS = ("clip_grad_norm_", "clip_grad_value_")
SAME_MARK = 1e-6  # relatively; each rank adds up its own mark

_current = shelf.Step()
_steps = 0
_unclipped: dict[int, torch.Tensor] = {}  # by the parameter's id
_optimized: list[torch.Tensor] = []
_observed_classes: set[type] = set()


def install() -> None:
    observe(torch.autograd, "backward", _on_backward)
    observe(Optimizer, "__init__", _on_create)
    observe(DistributedDataParallel, "register_comm_hook", _on_hook)
    for name in CLIPPINGS:
        observe(nn.utils, name, _on_clipping)


def _on_backward(*args: Any, **kwargs: Any) -> Observation:
    if models.in_nested_pass():
        return
    with calls.unfollowed():
        _end_pass()
        yield


def _end_pass() -> None:
    feeds.on_backward()
    _current.passes += 1
    _current.outputs.append(layers.end_pass())
    loss.is_after_backward = True


def _on_hook(ddp: Any, state: Any, hook: Any) -> Observation:
    if getattr(hook, "__name__", "").startswith(("fp16_compress", "bf16_compress")):
        loss.epsilon = torch.finfo(torch.bfloat16 if "bf16" in hook.__name__ else torch.float16).eps
    elif "powerSGD" in getattr(hook, "__name__", "") or "quantization" in getattr(hook, "__name__", ""):
        shelf.doubt("a communication hook compresses the gradients")
    yield


def _on_clipping(*args: Any, **kwargs: Any) -> Observation:
    """Clipping would hide a factor. Its argument may be a generator, which we must not use up."""
    with calls.unfollowed():
        for parameter in _optimized:
            if parameter.grad is not None:
                _unclipped.setdefault(id(parameter), _dense(parameter.grad))
        yield


def _on_create(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Observation:
    yield
    parameters = _parameters_of(optimizer)
    _optimized.extend(parameters)
    if any(models.manager_of(parameter) == "sharded" for parameter in parameters):
        shelf.doubt("the parameters are sharded, so no rank holds the whole gradient", is_fatal=True)
    elif not any(map(nn.parameter.is_lazy, parameters)):
        with calls.unfollowed():
            weights.meet(weights.name_for(None, parameters), parameters)
    if type(optimizer) not in _observed_classes:
        _observed_classes.add(type(optimizer))
        observe(type(optimizer), "step", _on_step)


def _on_step(optimizer: Optimizer, closure: Any = None, *args: Any, **kwargs: Any) -> Observation:
    global _current, _steps
    if calls.is_stepping:  # an optimizer inside another
        return
    parameters = _parameters_of(optimizer)
    if not closure:
        _take_gradients(parameters)
    calls.is_stepping = True
    try:
        yield
    finally:
        calls.is_stepping = False
    if closure:  # it has only now computed them
        _take_gradients(parameters)
    with calls.unfollowed():
        _steps += 1
        is_in_step = _compare(parameters) if shelf.is_single() else _shelve()
        weights.after_step(_steps, parameters)
    _current = shelf.Step()
    loss.begin_step()
    if _steps >= settings.scale["steps"] or not is_in_step:
        lifecycle.park(sites.here())


def _parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _take_gradients(parameters: list[torch.Tensor]) -> None:
    with calls.unfollowed():
        if not _current.passes and layers.has_outputs():  # they came from torch.autograd.grad
            _end_pass()
        for place, parameter in enumerate(parameters):
            if parameter.grad is not None:
                _current.gradients[place] = _dense(parameter.grad)
            if id(parameter) in _unclipped:
                _current.unclipped[place] = _unclipped[id(parameter)]
        _unclipped.clear()
        _current.gradients_mark = _mark_of(_current.gradients.values())
        _current.unclipped_mark = _mark_of(_current.unclipped.values())


def _dense(gradient: torch.Tensor) -> torch.Tensor:
    return shelf.copy_of(gradient.to_dense())


def _mark_of(gradients: Iterable[torch.Tensor]) -> float:
    return sum(float(gradient.abs().sum(dtype=torch.float64)) for gradient in gradients)


def _shelve() -> bool:
    if shelf.rank() > 0:
        _current.gradients, _current.unclipped = {}, {}
    shelf.put(f"step-{_steps}", _current)
    shelf.put("feeds", dict(feeds.found))
    if _steps == settings.scale["steps"]:
        shelf.put("weights", weights.at_first)
    return True


def _compare(parameters: list[torch.Tensor]) -> bool:
    """Return whether the single rank is still in step with the ranks."""
    ranks: list[shelf.Step] = shelf.take_all(f"step-{_steps}")
    shelf.put(f"step-{_steps}", _current)
    kept = shelf.take(f"step-{_steps}", folder="against") if "against" in settings.scale else ranks[0]
    names = [name or f"parameter {place}" for place, name in enumerate(models.names_of(parameters))]
    fields: dict[str, Any] = {"passes": _current.passes, "ranks_passes": [step.passes for step in ranks]}
    if _are_equal([step.gradients_mark for step in ranks]):
        fields["gradients"] = _products(names, kept.gradients, _current.gradients)
    if kept.unclipped and _current.unclipped and _are_equal([step.unclipped_mark for step in ranks]):
        fields["unclipped"] = _products(names, kept.unclipped, _current.unclipped)
    shares = _shares_of_passes(ranks)
    gaps = [gap for own, theirs in zip(_current.outputs, shares) for gap in layers.gaps(own, theirs)]
    if gaps:
        fields["outputs_gap"], fields["layer"] = max(gaps)
    journal.write("compared", **fields, epsilon=loss.epsilon, site=sites.here())
    return len(shares) == _current.passes


def _shares_of_passes(ranks: list[shelf.Step]) -> list[list[layers.Outputs]]:
    """For each pass that the single rank should make, the outputs of the ranks' passes that it stands for."""
    together = [list(outputs) for outputs in zip(*(step.outputs for step in ranks))]
    if settings.scale.get("in_turn"):
        return [[outputs] for of_pass in together for outputs in of_pass]
    return together


def _are_equal(marks: list[float]) -> bool:
    return max(marks) - min(marks) <= SAME_MARK * max(marks)


def _products(names: list[str], theirs: shelf.Gradients, ours: shelf.Gradients) -> list[list[Any]]:
    """A parameter with no gradient counts as one with zeros."""
    rows = []
    for place in sorted(theirs.keys() | ours.keys()):
        nothing = torch.zeros_like(ours.get(place, theirs.get(place)))  # type: ignore[arg-type]
        ranks, single = (_as_vector(side.get(place, nothing)) for side in (theirs, ours))
        if place >= len(names) or ranks.shape != single.shape:
            shelf.doubt("the model has other parameters on one rank", is_fatal=True)
            return []
        rows.append([names[place], float(ranks @ ranks), float(single @ single), float(ranks @ single)])
    return rows


def _as_vector(gradient: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(gradient) if gradient.is_complex() else gradient).flatten().double()
