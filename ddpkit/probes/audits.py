"""One audit hook for all probes. Python calls each hook for every `id()` too, so one is enough."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_listeners: dict[str, list[Callable[..., None]]] = {}


def listen(event: str, listener: Callable[..., None]) -> None:
    """Call `listener` with the event's arguments, just before Python does what the event describes."""
    if not _listeners:
        sys.addaudithook(_on_audit)
    _listeners.setdefault(event, []).append(listener)


def _on_audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _listeners:
        for listener in _listeners[event]:
            with suppress(OSError, TypeError, ValueError):  # if a path is bad, the call itself will complain
                listener(*arguments)
