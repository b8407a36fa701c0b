"""Steps in a job that has no torch.optim optimizer, and updates its weights by hand.

No call marks such a step, so it is seen afterwards: the weights that a training pass starts from
are not those that the pass before it started from.

    forward, gradients, w -= lr * g, forward, gradients, w -= lr * g, end
                                     ^ step 1 is written              ^ step 2

What happens to the weights in between and is undone, such as validating with an average, is not seen.
Only the fingerprints can tell whether there was a step, so this probe, unlike the others, waits for a GPU.
"""

import gc
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..records.calls import Site
from ..records.events import BY_HAND
from . import finite, lifecycle, models, schedule, sites, steps
from .fingerprint import NOTHING, PLAIN_TYPES, Round, fingerprints, is_capturing, leaves
from .journal import journal
from .patching import Observation, observe


@dataclass
class Weights:
    """The tensors being trained, as the latest training pass found them."""

    tensors: list[torch.Tensor] = field(default_factory=list)
    id: int = 0  # of their `optimizer` event, once they have changed
    hashes: str = ""
    site: Site = ()
    calls: int = 0  # the collectives made until that pass
    from_gradients: bool = False
    bare_tensors_count: bool | None = None
    tally: finite.Tally = field(default_factory=finite.Tally)


_weights = Weights()


def install() -> None:
    observe(DistributedDataParallel, "forward", _on_forward)
    observe(torch.autograd, "backward", _on_gradients)
    observe(torch.autograd, "grad", _on_gradients)
    observe(nn.Module, "load_state_dict", _on_load)
    lifecycle.last_words.append(_at_end)


def _is_needed() -> bool:
    if steps.has_optimizer():
        _weights.tensors, _weights.hashes = [], ""
        return False
    return not models.in_nested_pass() and not is_capturing()


def _on_forward(*args: Any, **kwargs: Any) -> Observation:
    # A rule that needs no gradients trains on passes that have none.
    if _is_needed() and (torch.is_grad_enabled() or not _weights.from_gradients):
        _begin_pass(_wrapped_parameters(), may_stop=not _weights.from_gradients)
    yield


def _on_gradients(outputs: Any = None, *args: Any, **kwargs: Any) -> Observation:
    if _is_needed():
        _weights.from_gradients = True
        _begin_pass(_wrapped_parameters() or _trained_leaves(outputs), may_stop=True)
    yield


def _on_load(*args: Any, **kwargs: Any) -> Observation:
    """Loading is no step. If the ranks load different weights, the next step begins from those."""
    if _is_needed() and _weights.hashes:
        _look_for_step(unsure=True)
        _weights.hashes = ""
    yield


def _at_end() -> None:
    if _is_needed() and _weights.hashes and not isinstance(sys.exception(), Exception):
        _look_for_step(unsure=True)


def _begin_pass(tensors: list[torch.Tensor], may_stop: bool) -> None:
    if not tensors:
        return
    _look_for_step()
    if not set(map(id, tensors)) <= set(map(id, _weights.tensors)):
        _weights.tensors, _weights.id = tensors, 0
        _weights.tally = finite.Tally()
        with Round() as taken:
            hashes = taken.of_each(tensors)
            _weights.tally.begin(taken, tensors)
        taken.wait()
        _weights.hashes = "".join(hashes())
    _weights.site, _weights.calls = sites.here(), journal.calls
    if may_stop:
        steps.stop_at_limit(_weights.site)


def _look_for_step(unsure: bool = False) -> None:
    """`unsure`: no training pass starts from these weights, so more than the update may have changed them."""
    before = _weights.hashes
    _weights.hashes = "".join(fingerprints(_weights.tensors))
    if before in ("", _weights.hashes):
        return
    if not _weights.id:
        _weights.id = steps.define_optimizer(BY_HAND, _weights.tensors, _weights.site)
    hashes = {"before": before, "grads": NOTHING * len(_weights.tensors), "after": _weights.hashes}
    with Round(schedule.wants_weights()) as taken:
        spoilage = _weights.tally.after_step(taken, _weights.tensors)
    taken.wait()
    steps.write_step(
        [taken],
        lambda: {**hashes, "settings": [], **spoilage()},
        optimizer=_weights.id,
        site=_weights.site,
        began=_weights.calls,
        unsure=unsure,
    )


def _wrapped_parameters() -> list[torch.Tensor]:
    return [parameter for parameters in models.trainable.values() for parameter in parameters]


def _trained_leaves(outputs: Any) -> list[torch.Tensor]:
    """With no DDP model: the parameters that a loss depends on."""
    found = list(graph_leaves(part.grad_fn for part in leaves(outputs) if isinstance(part, torch.Tensor)))
    if parameters := [leaf for leaf in found if isinstance(leaf, nn.Parameter)]:
        return list(parameters)
    # Beside a model, a bare tensor is an input that is being optimised, as in an adversarial attack.
    if _weights.bare_tensors_count is None:
        _weights.bare_tensors_count = not any(type(thing) is nn.Parameter for thing in gc.get_objects())
    return found if _weights.bare_tensors_count else []


def graph_leaves(nodes: Iterable[Any]) -> Iterator[torch.Tensor]:
    """The tensors that get a gradient from these autograd nodes."""
    waiting = list(nodes)
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if type(getattr(node, "variable", None)) in PLAIN_TYPES:
            yield node.variable
        waiting += [following for following, _ in node.next_functions]
