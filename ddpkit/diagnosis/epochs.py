"""A rank's passes over its loaders, and which batches it trained on."""

from dataclasses import dataclass, field

from ..records.events import Event, Site
from ..records.process import Process

Sample = int | str  # an index into the data set, or a fingerprint of the content


@dataclass
class Epoch:
    loader: Event
    site: Site
    length: int | None
    batches: list[Event] = field(default_factory=list)
    trained: list[Event] = field(default_factory=list)
    complete: bool = False
    sliced: bool = False  # the model got only a part of each batch

    def samples(self, by_index: bool, batches: list[Event] | None = None) -> list[Sample]:
        chosen = (self.trained or self.batches) if batches is None else batches
        return [sample for batch in chosen for sample in batch["indices" if by_index else "samples"]]

    @property
    def has_indices(self) -> bool:
        return all(batch["indices"] is not None for batch in self.batches)


@dataclass
class _InUse:
    """The latest batch of a loader, until the next one comes."""

    epoch: Epoch
    batch: Event
    forwards: list[Event] = field(default_factory=list)
    backward: bool = False

    def settle(self) -> None:
        evaluated = self.forwards and not self.forwards[0]["grad"]
        in_same_loop = any(
            forward["grad"] and _same_function(forward, self.batch) for forward in self.forwards
        )
        if self.backward and self.batch["grad"] and (not evaluated or in_same_loop):
            self.epoch.trained.append(self.batch)
            shapes = [forward["shape"] for forward in self.forwards if forward["grad"] and forward["shape"]]
            rows = len(self.batch["samples"])
            fed = sum(shape[0] for shape in shapes)
            self.epoch.sliced |= 0 < fed < rows and not any(rows in shape[:2] for shape in shapes)


def _same_function(a: Event, b: Event) -> bool:
    return bool(a["site"] and b["site"]) and a["site"][0].function == b["site"][0].function


def gradient_passes(process: Process) -> list[Event]:
    """Those that train. Beside backward(), torch.autograd.grad serves a penalty or an inner loop."""
    if process.events["backward"] or not process.steps:
        return process.events["backward"]
    return process.events["gradients"]


def epochs_of(process: Process) -> list[Epoch]:
    loaders = {loader["id"]: loader for loader in process.events["loader"]}
    events = [(e["order"], kind, e) for kind in ("epoch", "batch", "forward") for e in process.events[kind]]
    events += [(e["order"], "backward", e) for e in gradient_passes(process)]
    events.sort(key=lambda entry: entry[0])
    epochs: list[Epoch] = []
    current: dict[int, Epoch] = {}
    in_use: dict[int, _InUse] = {}
    for _, kind, event in events:
        if kind == "forward":
            for use in in_use.values():
                use.forwards += [event] if len(use.forwards) < 64 else []
        elif kind == "backward":
            for use in in_use.values():
                use.backward = True
        else:
            loader = event["loader"]
            previous = in_use.pop(loader, None)
            # A batch after which the loader was dropped may have been only a peek.
            if previous and (kind == "batch" or event["complete"] or previous.epoch.trained):
                previous.settle()
            if kind == "batch":
                current[loader].batches.append(event)
                # Lightning counts batches, and never asks for the one past the end.
                current[loader].complete = len(current[loader].batches) == current[loader].length
                in_use[loader] = _InUse(current[loader], event)
            elif event["complete"]:
                current[loader].complete = True
            else:
                current[loader] = Epoch(loaders[loader], event["site"], event.get("length"))
                epochs.append(current[loader])
    for use in in_use.values():
        if use.epoch.trained:
            use.settle()
    return [epoch for epoch in epochs if epoch.batches]


def by_loader(epochs: list[Epoch]) -> dict[tuple[object, ...], list[Epoch]]:
    """Loaders made and read on the same lines are one, even if it is built anew for each epoch."""
    grouped: dict[tuple[object, ...], list[Epoch]] = {}
    for epoch in epochs:
        lines = tuple(frame[:2] for frame in epoch.loader["site"] + epoch.site[:1])
        grouped.setdefault(lines, []).append(epoch)
    return grouped
