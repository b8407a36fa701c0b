"""Which forward line made each autograd node, so that a backward op can be traced to it.

A node bears a number, but each thread counts its own. On a GPU the backward pass has a thread to itself, and
activation checkpointing makes nodes there whose numbers the main thread has used too. So there is a table
for each thread, and a node is looked up in that of the thread which asked for the backward pass.
"""

import threading
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from ..records.calls import Site
from .internals import number_of, private
from .patching import Observation, observe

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


def newest_is_unknown() -> bool:
    return _newest() not in _makers[threading.get_ident()]


def note_newest(maker: Maker) -> None:
    table = _makers[threading.get_ident()]
    table.setdefault(_newest(), maker)
    if len(table) > 2 * NODES_REMEMBERED:
        _makers[threading.get_ident()] = dict(list(table.items())[-NODES_REMEMBERED:])


def maker_of(node: Any) -> Maker | None:
    return _makers[_asking[-1]].get(number_of(node))


def _newest() -> int:
    return int(private("node_number")()) - 1
