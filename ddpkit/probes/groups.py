"""Joining, creating and leaving process groups."""

import inspect
import os
import sys
import urllib.parse
from typing import Any

import torch.distributed as dist

from . import environment, holding, lifecycle, routes, sites
from .internals import place_of
from .journal import journal
from .patching import Observation, observe

NOT_GIVEN = -1  # the default of init_process_group's rank and world_size

joined = 0  # group names start over with each init_process_group
_members: dict[str, list[int]] = {}


def install() -> None:
    for module in (dist, dist.distributed_c10d, sys.modules["torch.distributed.device_mesh"]):
        observe(module, "init_process_group", _on_init)
        if hasattr(module, "split_group"):
            observe(module, "split_group", _on_split)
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
    """That of GPU tensors, if it has two. `get_backend` says "undefined" where the script named none."""
    backends = routes.backends_in(dist.get_backend_config(group))
    return backends.get("cuda") or next(iter(backends.values()))


def _declare(name: str, members: list[int], backend: str) -> None:
    _members[name] = members
    journal.write("group", name=name, members=members, backend=backend)


def _issue_once(**call: Any) -> None:
    journal.issue(b"%d\n" % journal.define_once("call", **call, site=sites.here()))
    if holding.hold and call["op"] != "init_process_group":
        holding.hold(call, lambda: None)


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

    def claimed(name: str) -> int:
        if given.get(name, NOT_GIVEN) != NOT_GIVEN:
            return int(given[name])
        return int(url.get(name, os.environ.get(name.upper(), NOT_GIVEN)))

    rank, world_size = claimed("rank"), claimed("world_size")
    return (rank, world_size) if 0 <= rank < world_size else None


def _on_new_group(
    ranks: Any = None,
    timeout: Any = None,
    backend: Any = None,
    *args: Any,
    use_local_synchronization: bool = False,
    **kwargs: Any,
) -> Observation:
    world = list(range(dist.get_world_size()))
    members = world if ranks is None else sorted(ranks)
    is_member = dist.get_rank() in members
    if use_local_synchronization and not is_member:
        return
    name, callers = f"{joined}/new_group", world
    route = routes.router.describe_creation(backend)
    if use_local_synchronization:
        name, callers = f"{name}{members}", members
    if name not in _members:
        _declare(name, callers, _backend_of(dist.group.WORLD))
    # Gloo connects the members here. NCCL waits for the first call on the group, unless it splits.
    blocking = is_member
    if "planned" not in route:  # a rehearsal is on Gloo, whatever it plans
        blocking = route["eager"] or (is_member and route["backend"] == "gloo")
    _issue_once(op="new_group", group=name, ranks=members, blocking=blocking, **route)
    yield


def _on_split(parent_pg: Any = None, *args: Any, **kwargs: Any) -> Observation:
    """It waits for every rank of the parent group."""
    parent = name_of(parent_pg or dist.group.WORLD)
    name = f"{parent} split"
    if name not in _members:
        _declare(name, members_of(parent), _backend_of(parent_pg))
    _issue_once(op="split_group", group=name)
    yield


def _on_destroy(group: Any = None) -> Observation:
    if dist.is_initialized() and group in (None, dist.group.WORLD):
        journal.write("leave", prefix=f"{joined}/", site=sites.here(), raising=sys.exception() is not None)
    yield
