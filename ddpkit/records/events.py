"""The events that a process writes, one JSON line each. docs/format.md describes every field."""

from dataclasses import dataclass
from typing import Any, NamedTuple

FORMAT = 1

Event = dict[str, Any]

# The fields that an event of each kind must have. Readers skip kinds and fields they do not know.
FIELDS: dict[str, dict[str, type]] = {
    "start": {"format": int, "pid": int, "time": float, "role": str},
    "rank": {"rank": int, "world_size": int},
    "site": {"id": int, "frames": list},
    "group": {"name": str, "members": list, "backend": str},
    "call": {"id": int, "op": str, "group": str},
    "wait": {"calls": list},
    "leave": {},
    "environment": {"values": dict},
    "flags": {"values": dict},
    "log": {"row": int, "values": dict},
    "model": {"id": int, "group": str, "elements": int},
    "forward": {"model": int, "sync": bool, "grad": bool},
    "backward": {},
    "gradients": {},
    "input": {"hash": str},
    "load": {},
    "optimizer": {"id": int, "parameters": list},
    "step": {"optimizer": int, "grads": str, "after": str, "settings": list},
    "loader": {"id": int},
    "epoch": {"loader": int, "complete": bool},
    "batch": {"loader": int, "hash": str},
    "worker-draws": {"generator": str, "state": str},
    "seed": {"generator": str},
    "draw": {"generator": str, "state": str},
    "order": {"ordered": str, "unordered": str},
    "op": {"id": int, "name": str},
    "ops": {"rows": list},
    "graph": {"hash": str},
    "read": {"path": str},
    "rendezvous-file": {"path": str},
    "skipped": {"what": str},
    "child": {"pid": int, "code": int},
    "end": {"how": str},
    "exit": {},
    "stack": {"frames": list},
}

SITE_FIELDS = ("site", "around", "scheduler", "seeded_at", "split", "fetch", "walk")  # these hold a site's id
BY_HAND = "by hand"  # the `type` of the optimizer that stands for updates written without one
HASH_WIDTH = 16  # hex digits of one tensor's fingerprint, in a step's joined fingerprints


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


def split_hashes(joined: str) -> list[str]:
    return [joined[start : start + HASH_WIDTH] for start in range(0, len(joined), HASH_WIDTH)]
