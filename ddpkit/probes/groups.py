"""Joining, creating and leaving process groups."""

import inspect
import os
import sys
import urllib.parse
from typing import Any

import torch.distributed as dist

from . import environment, lifecycle, sites
from .internals import place_of
from .journal import journal
from .patching import Observation, observe

joined = 0  # group names start over with each init_process_group
_members: dict[str, list[int]] = {}


def install() -> None:
    for module in (dist, dist.distributed_c10d, sys.modules["torch.distributed.device_mesh"]):
        observe(module, "init_process_group", _on_init)
    for module in (dist, dist.distributed_c10d):
        observe(module, "destroy_process_group", _on_destroy)
    observe(*place_of("create_group"), _on_new_group)


def name_of(group: Any) -> str:
    """The group's name in the journal, which is told its members on first sight."""
    name = f"{joined}/{group.group_name}"
    if name not in _members:
        _declare(name, dist.get_process_group_ranks(group), _backend_of(group))
    return name


def members_of(name: str) -> list[int]:
    return _members[name]


def _backend_of(group: Any) -> str:
    return "nccl" if "nccl" in str(dist.get_backend(group)) else str(dist.get_backend(group))


def _declare(name: str, members: list[int], backend: str) -> None:
    _members[name] = members
    journal.write("group", name=name, members=members, backend=backend)


def _issue_once(**call: Any) -> None:
    journal.issue(b"%d\n" % journal.define_once("call", **call, site=sites.here()))


def _on_init(*args: Any, **kwargs: Any) -> Observation:
    global joined
    if dist.is_initialized() or (claim := _claimed_place(args, kwargs)) is None:
        return
    joined += 1
    rank, world_size = claim
    lifecycle.capture_output()
    lifecycle.listen_for_stack_requests()
    journal.write("rank", rank=rank, world_size=world_size, site=sites.here())
    name = f"{joined}/init"
    _declare(name, list(range(world_size)), "store")
    _issue_once(op="init_process_group", group=name)
    yield
    name_of(dist.group.WORLD)
    environment.write_environment()


def _claimed_place(args: Any, kwargs: Any) -> tuple[int, int] | None:
    """Rank and world size, from where init_process_group itself looks for them."""
    given = inspect.signature(dist.init_process_group).bind(*args, **kwargs).arguments
    url = dict(urllib.parse.parse_qsl(urllib.parse.urlparse(given.get("init_method") or "").query))
    place = []
    for name in ("rank", "world_size"):
        value = given.get(name, -1)
        place.append(int(url.get(name, os.environ.get(name.upper(), -1)) if value == -1 else value))
    return (place[0], place[1]) if 0 <= place[0] < place[1] else None


def _on_new_group(
    ranks: Any = None, *args: Any, use_local_synchronization: bool = False, **kwargs: Any
) -> Observation:
    world = list(range(dist.get_world_size()))
    members = world if ranks is None else sorted(ranks)
    if use_local_synchronization and dist.get_rank() not in members:
        return
    name = f"{joined}/new_group" + (f"{members}" if use_local_synchronization else "")
    backend = _backend_of(dist.group.WORLD)
    if name not in _members:
        _declare(name, members if use_local_synchronization else world, backend)
    # Gloo connects the members here; NCCL waits for the first call on the group.
    connects = backend == "gloo" and dist.get_rank() in members
    _issue_once(op="new_group", group=name, ranks=members, blocking=connects)
    yield


def _on_destroy(group: Any = None) -> Observation:
    if dist.is_initialized() and group in (None, dist.group.WORLD):
        journal.write("leave", prefix=f"{joined}/", site=sites.here(), raising=sys.exception() is not None)
    yield
