"""Why replicas parted at a step: the weights going in, the gradients, or the update."""

import math
from dataclasses import dataclass, field

from ..records.events import Event, Site
from ..records.finding import Location, name_ranks
from ..records.process import Process
from ..records.recording import Ranks
from .passes import passes_of, where
from .replicas import Replicas

UNMANAGED = "the optimizer holds parameters that DDP does not manage"


@dataclass
class Cause:
    text: str
    help: str
    sites: list[Site]
    note: str = ""
    locations: list[Location] = field(default_factory=list)  # that only some ranks passed


def lone_step(steps: dict[int, Event], members: list[int]) -> Cause:
    return Cause(
        f"only {name_ranks(steps)} took this optimizer step, "
        f"and {name_ranks(set(members) - set(steps))} did not",
        "step on all ranks or on none: all_reduce whatever decides it",
        [],
    )


def cause_at(replicas: Replicas, steps: dict[int, Event], ranks: Ranks) -> Cause:
    process, step = ranks[min(steps)], steps[min(steps)]
    if replicas.by_hand and not replicas.differing(steps, "before"):
        return _by_hand_cause(replicas, process, step, replicas.differing(steps, "after"))
    grads = replicas.differing(steps, "grads")
    unmanaged = grads and not replicas.managed
    if replicas.differing(steps, "before") and not (unmanaged and step["step"] == 0):
        return _weights_cause(steps, ranks)
    if unmanaged:
        return Cause(
            f"{UNMANAGED}, so nothing averages their gradients",
            "wrap the module that owns them in DDP, "
            "and finish building and unfreezing a model before wrapping it",
            [
                replicas.optimizer["site"],
                process.last("model").get("site", ()),
                _before(process, "backward", step),
            ],
        )
    if grads:
        return _gradient_cause(process, step, replicas.parameter(grads[0])["model"])
    return _update_cause(replicas, steps)


def _by_hand_cause(replicas: Replicas, process: Process, step: Event, differing: list[int]) -> Cause:
    forward, backward, grad = (_before(process, kind, step) for kind in ("forward", "backward", "gradients"))
    began = process.events["step"][step["step"] - 1]["at"] if step["step"] else 0
    reduced = [call for call in process.calls[began : step["at"]] if call.op.startswith("all_reduce")]
    elements = sum(math.prod(replicas.parameter(index)["shape"]) for index in replicas.indices)
    averaging = "all_reduce each gradient and divide it by the world size before the update"
    if sum(sum(call.sizes) for call in reduced) >= elements:
        return Cause(
            "the gradients were all-reduced, but the update written by hand gave different weights",
            "update from the averaged gradients, with the same step size on every rank and no local noise",
            [grad, backward],
        )
    if grad and not backward:
        return Cause(
            "the weights are updated by hand from torch.autograd.grad, whose gradients DDP never averages",
            f"call backward() through a DDP wrapper, or {averaging}",
            [grad, forward],
        )
    if backward and replicas.managed and differing:
        return _gradient_cause(process, step, replicas.parameter(differing[0])["model"])
    return Cause("the weights are updated by hand, and nothing averages the update", averaging, [backward])


def _before(process: Process, kind: str, step: Event) -> Site:
    """The site of the last such event since the step before this one."""
    events = [event for event in process.events[kind] if event["step"] == step["step"]]
    return tuple(events[-1]["site"]) if events else ()


def _weights_cause(steps: dict[int, Event], ranks: Ranks) -> Cause:
    process, step = ranks[min(steps)], steps[min(steps)]
    wrapped = process.last("model").get("site", ())
    loads = [at for r, theirs in steps.items() for at in ranks[r].locate(_before(ranks[r], "load", theirs))]
    if step["step"]:
        text = "the weights were changed between steps, and not alike on all ranks"
    else:
        text = (
            "the weights were changed after DDP made them equal"
            if wrapped
            else "the weights differ from the start"
        )
    return Cause(
        text,
        "load, clamp or reinitialise weights on every rank alike, or broadcast them afterwards",
        [] if step["step"] else [wrapped],
        "they already differed when optimizer.step() began"
        + ("" if loads else "; a forward pass can write to them too, as Embedding(max_norm=...) does"),
        loads,
    )


def _gradient_cause(process: Process, step: Event, model: int) -> Cause:
    earlier = [
        s["order"] for s in process.events["step"][: step["step"]] if s["optimizer"] == step["optimizer"]
    ]
    window = [
        one for one in passes_of(process) if max(earlier, default=0) < one.event["order"] < step["order"]
    ]
    backwards = [one for one in window if one.kind == "backward"]
    last = backwards[-1] if backwards else None
    forwards = [one for one in window if one.event.get("model") == model and one.event["grad"]]
    forwards = [one for one in forwards if last and one.event["order"] < last.event["order"]]
    expected = next((event["elements"] for event in process.events["model"] if event["id"] == model), 0)
    if last is None:
        text = "the gradients differ, and no backward() ran in this step to average them"
        return Cause(
            text,
            "DDP averages only what backward() computes; all_reduce gradients that you set",
            [_before(process, "gradients", step)],
        )
    if forwards and not forwards[-1].event["sync"]:
        return Cause(
            "no_sync() covered the last backward() before the step, so its gradients were never averaged",
            "run the last forward and backward pass of each accumulation window outside no_sync()",
            [forwards[-1].site, last.site],
        )
    armed = forwards and not any(forwards[-1].event["order"] < one.event["order"] for one in backwards[:-1])
    if not forwards or not (armed or last.elements):
        return Cause(
            "the forward pass went around the DDP wrapper, so backward() averaged no gradients",
            "call the wrapper that DDP returns, "
            "and move whatever you call on the inner model into its forward()",
            [last.event.get("around") or process.last("model")["site"], last.site],
            "only the wrapper's forward arms the all-reduce in the backward pass that follows",
        )
    if last.elements < expected:
        return Cause(
            "backward() left some parameters without a gradient, so DDP never finished averaging",
            "pass find_unused_parameters=True to DDP, or use every parameter",
            [forwards[-1].site, last.site],
            f"{last.elements:,} of {expected:,} gradient elements were all-reduced",
        )
    return Cause(
        "the gradients were averaged, then changed differently on each rank before the step",
        "make what you do to .grad between these lines the same on every rank: no local loss, no local noise",
        [last.site],
        f"backward() at {where(last.site)} all-reduced every gradient",
    )


def _update_cause(replicas: Replicas, steps: dict[int, Event]) -> Cause:
    first = steps[min(steps)]
    agreed = "the weights going in and the gradients were identical"
    for rank, step in steps.items():
        for ours, theirs in zip(first["settings"], step["settings"]):
            for name in (name for name in ours | theirs if ours.get(name) != theirs.get(name)):
                mine, other = _told_apart(ours.get(name), theirs.get(name))
                scheduler = first.get("scheduler") or step.get("scheduler") if first["step"] else ()
                return Cause(
                    f"the optimizer's {'learning rate' if name == 'lr' else name} is {mine} on rank "
                    f"{min(steps)} and {other} on rank {rank}",
                    "step the scheduler on every rank, with a value that has been all_reduced"
                    if scheduler
                    else "set it from values that are the same on every rank",
                    [scheduler or replicas.optimizer["site"]],
                    agreed,
                )
    if len({step.get("state") for step in steps.values()}) > 1:
        text = "the optimizer's state, such as its momentum, differs between the ranks"
        return Cause(
            text, "load or reset the optimizer's state on every rank", [replicas.optimizer["site"]], agreed
        )
    return Cause(
        "the same update gave different weights, for a reason that was not found",
        "look for random draws or rank-dependent values inside optimizer.step()",
        [replicas.optimizer["site"]],
        f"ruled out: {agreed}, and so were the optimizer's settings and a sample of its state",
    )


def _told_apart(a: object, b: object) -> tuple[str, str]:
    """Short forms of two settings, unless those look the same."""
    short = [f"{value:.6g}" if isinstance(value, float) else str(value) for value in (a, b)]
    return (short[0], short[1]) if short[0] != short[1] else (str(a), str(b))
