"""The one way in which a call can be held back. Only live ranks use it; see notebook/live/gate.py."""

from collections.abc import Callable
from typing import Any

# Given a call's description and a function that makes it, it returns what the caller is to get.
hold: Callable[[dict[str, Any], Callable[[], Any]], Any] | None = None
