"""Following NaN and infinity from op to op, in a check's rerun. It waits for every op, so it is slow.

The first op that gives one is not always to blame, since a mask of -inf is harmless. So each tensor that
holds one is marked with where it came from, and in the end we read the mark on the weights:

    masked_fill ─▶ -inf (a) ─▶ softmax ─▶ finite
    log ─────────▶ -inf (b) ─▶ mul ─────▶ NaN (b) ─▶ gradients (b) ─▶ weights (b)
"""

import itertools
import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import wrapt
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from . import models, operations, schedule, steps
from .fingerprint import PLAIN_TYPES, count_non_finite, holds_numbers, is_capturing, leaves, unobserved
from .journal import journal
from .patching import Observation, observe
from .settings import settings
from .signatures import signature_of


@dataclass(frozen=True)
class Mark:
    """The fields of an `origin` event, and when the value arose."""

    serial: int
    nan: int | None = None
    infinity: int | None = None
    is_literal: bool = False
    received: int | None = None
    parameter: str = ""


_marks = WeakIdKeyDictionary()  # by storage, so that views share theirs
_serials = itertools.count()
_on_the_loss: list[Mark] = []  # in the passes of this step
_trained: dict[int, torch.Tensor] = {}  # by id


def install() -> None:
    operations.follow = _run
    observe(torch.autograd, "backward", _on_backward)
    register_optimizer_step_post_hook(_note_parameters)
    steps.after_step.append(_read_the_weights)
    # Ops inside a compiled kernel cannot be seen.
    wrapt.register_post_import_hook(lambda _: torch.compiler.set_stance("force_eager"), "torch._dynamo")


def _run(number: int, op: Any, args: Any, kwargs: Any) -> Any:
    if is_capturing():
        return op(*args, **kwargs)
    signature = signature_of(op)
    inputs = signature.read(args, kwargs)
    with unobserved():
        given = [_mark_on(tensor, number) for tensor in _bad_among(inputs)]  # an op may overwrite them
    result = op(*args, **kwargs)
    with unobserved():
        for tensor in _bad_among(signature.written(args, result)):
            _marks[tensor.untyped_storage()] = _mark_for(tensor, given, number, inputs)
    return result


def _bad_among(values: Any) -> list[torch.Tensor]:
    tensors = [leaf for leaf in leaves(values) if type(leaf) in PLAIN_TYPES and holds_numbers(leaf)]
    return [tensor for tensor in tensors if count_non_finite(tensor.detach())]


def _mark_on(tensor: torch.Tensor, number: int) -> Mark:
    """One that no op here has made came from elsewhere: the data, a checkpoint or another rank."""
    mark: Mark | None = _marks.get(tensor.untyped_storage())
    has_nan = bool(tensor.isnan().any())
    if mark and (mark.nan is not None or mark.received is not None or not has_nan):
        return mark
    name = models.names_of([tensor])[0] if isinstance(tensor, nn.Parameter) else ""
    mark = _marks[tensor.untyped_storage()] = Mark(next(_serials), received=number, parameter=name or "")
    return mark


def _mark_for(output: torch.Tensor, given: list[Mark], number: int, inputs: list[Any]) -> Mark:
    if with_nan := [mark for mark in given if mark.nan is not None]:
        return min(with_nan, key=lambda mark: mark.serial)
    has_nan = bool(output.isnan().any())
    if not given:
        if has_nan:
            return Mark(next(_serials), nan=number)
        is_literal = any(isinstance(value, float) and math.isinf(value) for value in inputs)
        return Mark(next(_serials), infinity=number, is_literal=is_literal)
    cause = min(given, key=lambda mark: (mark.is_literal, mark.serial))
    return replace(cause, nan=number) if has_nan and cause.received is None else cause


def _on_backward(tensors: Any = None, *args: Any, **kwargs: Any) -> Observation:
    """After a loss that is not finite, whatever the backward pass makes of it is only a consequence."""
    with unobserved():
        marks = [_marks.get(loss.untyped_storage()) for loss in _bad_among(tensors)]
    _on_the_loss.extend(filter(None, marks))
    yield


def _note_parameters(optimizer: Optimizer, *args: Any) -> None:
    _trained.update({id(one): one for group in optimizer.param_groups for one in group["params"]})


def _read_the_weights() -> None:
    wrapped = {id(one): one for parameters in models.trainable.values() for one in parameters}
    with unobserved():
        spoilt = _bad_among(list((_trained or wrapped).values()))
        marks = [_marks.get(parameter.untyped_storage()) for parameter in spoilt]
        has_nan = any(parameter.isnan().any() for parameter in spoilt)
    # Infinity that a parameter held from the start is meant to be there.
    marks = [mark for mark in marks if mark and (has_nan or not (mark.is_literal or mark.parameter))]
    if marks:
        fields = asdict(min(_on_the_loss or marks, key=lambda mark: (mark.nan is None, mark.serial)))
        del fields["serial"]
        journal.write("origin", **fields)
        settings.steps = schedule.steps_taken  # there is nothing more to learn
    _on_the_loss.clear()
