"""A call between ranks, its group, and the place in the user's code that made it."""

from dataclasses import dataclass
from typing import NamedTuple

POINT_TO_POINT = ("send", "recv")


class Frame(NamedTuple):
    file: str
    line: int
    source: str
    function: str


Site = tuple[Frame, ...]  # the user's frames, innermost first; empty when there were none


class Group(NamedTuple):
    name: str
    members: tuple[int, ...]
    backend: str
    key: str  # ranks that disagree can give one name to different members


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    """A collective, send, receive or group creation. Repeats of one call share one object."""

    op: str
    group: Group
    site: Site = ()
    shapes: tuple[tuple[int, ...], ...] = ()
    dtype: str = ""
    sizes: tuple[int, ...] = ()  # the element counts on which all ranks must agree
    root: int | None = None
    reduce: str = ""
    peer: int | None = None  # None in a receive from any source
    tag: int = 0
    ranks: tuple[int, ...] = ()  # the members of a group being created
    sends: tuple[int, ...] = ()  # all-to-all: elements for each member, and from each
    receives: tuple[int, ...] = ()
    blocking: bool = True
    origin: str = "user"  # or who called for the user: gradients, buffers, setup, join
    api: str = ""  # the function that the user called, where it is not the op
    handling: str = ""  # the exception that was being handled
    threaded: bool = False
    loop: str = ""  # where it stands to the training loop: inner, outer, branch or after
    key: str = ""  # of the dict or set that the caller is walking
    walk: Site = ()  # the line of that loop
