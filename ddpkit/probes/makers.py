"""Which forward line made each autograd node, so that a backward op can be traced to it.

A node bears a number, but each thread counts its own. On a GPU the backward pass has a thread to itself, and
activation checkpointing makes nodes there whose numbers the main thread has used too. So there is a table
for each thread, and a node is looked up in that of the thread which asked for the backward pass.
"""

import threading
from collections import defaultdict
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import torch

from ..records.calls import Site
from . import module_paths, sites
from .internals import number_of, private
from .patching import Observation, observe
from .settings import settings

NODES_REMEMBERED = 1 << 15  # for each thread


class Maker(NamedTuple):
    site: Site
    module: str


_makers: dict[int | None, dict[int, Maker]] = defaultdict(dict)  # by thread, then by the node's number
_asking = [threading.main_thread().ident]  # the threads whose backward passes are under way, innermost last


def install() -> None:
    observe(torch.autograd, "backward", _on_backward)
    observe(torch.autograd, "grad", _on_backward)


def _on_backward(*args: Any, **kwargs: Any) -> Observation:
    _asking.append(threading.get_ident())
    try:
        yield
    finally:
        _asking.pop()


def cause_of_op() -> tuple[Site, str, bool]:
    """The user's line and module, and whether the op that runs now is a backward one.

    Those of a backward op are the line and module of the forward op that it differentiates.
    """
    node = private("autograd_node")()
    if node is None:
        maker = _running_now()
        _note_newest(maker)
        return maker.site, maker.module, False
    remember_newest()  # activation checkpointing makes nodes during the backward pass
    maker = _makers[_asking[-1]].get(number_of(node)) or Maker(sites.here(), "")
    return maker.site, maker.module, True


def remember_newest() -> None:
    if _newest() not in _makers[threading.get_ident()]:
        _note_newest(_running_now())


def _running_now() -> Maker:
    return _shared_maker(sites.here(), module_paths.here() if settings.level == "ops" else "")


@lru_cache(maxsize=4096)
def _shared_maker(site: Site, module: str) -> Maker:
    """The nodes of one line share one, which keeps the tables small."""
    return Maker(site, module)


def _note_newest(maker: Maker) -> None:
    table = _makers[threading.get_ident()]
    table.setdefault(_newest(), maker)
    if len(table) > 2 * NODES_REMEMBERED:
        _makers[threading.get_ident()] = dict(islice(table.items(), NODES_REMEMBERED, None))


def _newest() -> int:
    return int(private("node_number")()) - 1
