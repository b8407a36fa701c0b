"""Forward and backward passes, with the communication that each one caused."""

from dataclasses import dataclass

from ..records.events import Event, Site
from ..records.process import Process


@dataclass
class Pass:
    kind: str  # forward (through a DDP wrapper) or backward
    event: Event
    elements: int  # forward: broadcast by the wrapper; backward: of gradients all-reduced

    @property
    def site(self) -> Site:
        return tuple(self.event["site"])


def passes_of(process: Process) -> list[Pass]:
    passes = [Pass(kind, event, 0) for kind in ("forward", "backward") for event in process.events[kind]]
    passes.sort(key=lambda one: one.event["order"])
    ends = [one.event["at"] for one in passes[1:]] + [len(process.calls)]
    for one, end in zip(passes, ends):
        origin = "gradients" if one.kind == "backward" else "forward"
        one.elements = sum(
            sum(call.sizes) for call in process.calls[one.event["at"] : end] if call.origin == origin
        )
    return passes


def uses_join(process: Process) -> bool:
    return any(call.origin == "join" for call in set(process.calls))


def with_caller(site: Site) -> Site:
    """The innermost line and, if that is in a helper module, the line in another file that led to it."""
    return site[:1] + tuple(frame for frame in site if frame.file != site[0].file)[:1]


def where(site: Site) -> str:
    return f"{site[0].file}, line {site[0].line}" if site else "library code"
