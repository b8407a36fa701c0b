"""Two things that every local job needs, watched or not: a store on loopback, and a safe teardown."""

import itertools
import os
import socket
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .internals import place_of
from .journal import journal
from .patching import Observation, observe
from .settings import settings

LOOPBACK = ("127.0.0.1", "localhost")

# If a DDP model holds the last reference to its group, freeing the model can hang: the group's
# destructor waits for a thread that waits for the GIL. So we hold one too.
_held_groups: list[Any] = []
_rendezvous_numbers = itertools.count()


def install() -> None:
    setattr(*place_of("rendezvous_store"), _open_store)
    setattr(*place_of("rendezvous_file"), _open_file_store)
    observe(DistributedDataParallel, "__init__", _hold_group)


def _hold_group(model: Any, *args: Any, **kwargs: Any) -> Observation:
    yield
    _held_groups.append(model.process_group)


def _open_file_store(path: str, world_size: int) -> dist.Store:
    """torch deletes the file in an orderly exit. We skip that, so the supervisor has to be told."""
    journal.write("rendezvous-file", path=os.path.abspath(path))
    return dist.FileStore(path, world_size)


def _open_store(host_name: str, port: int, world_size: int, is_master: bool, **options: Any) -> dist.Store:
    _held_groups.clear()  # a store of an earlier group may still have the port
    if port == settings.store_port:
        store = dist.TCPStore(host_name, port, is_master=False, timeout=options["timeout"])
        return dist.PrefixStore(f"rendezvous-{next(_rendezvous_numbers)}", store)
    if is_master and host_name in LOOPBACK:
        # TCPStore would listen on every interface. If the port is taken, let it say so itself.
        with suppress(OSError):
            options["master_listen_fd"] = socket.create_server((LOOPBACK[0], port)).detach()
    return dist.TCPStore(host_name, port, world_size, is_master, **options)
