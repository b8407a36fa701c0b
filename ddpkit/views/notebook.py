"""What we need of IPython. It is never imported unless it is already running."""

import sys
from typing import Any

from ..records.finding import Finding
from . import markup


def kernel_shell() -> Any:
    """The shell of a notebook's kernel; None in a terminal, IPython's own included."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    return shell if hasattr(shell, "kernel") else None


def is_attended() -> bool:
    """Whether someone can click. papermill and nbconvert tell the kernel that nobody can answer input()."""
    return bool(_request("content").get("allow_stdin"))


def cell_identity() -> str:
    """The same each time a cell is run: its id, or its code where the front end sends no id."""
    return str(_request("metadata").get("cellId") or _request("content").get("code"))


def _request(part: str) -> dict[str, Any]:
    """A part of the message that asked the kernel to run this cell."""
    return dict((getattr(kernel_shell(), "parent_header", None) or {}).get(part, {}))


def execution_count() -> int | None:
    """It tells one run of a cell from the next."""
    return getattr(kernel_shell(), "execution_count", None)


def show_findings_as_html() -> None:
    """A Finding is plain data and knows nothing of views, so its HTML is registered from here."""
    if shell := kernel_shell():
        html = shell.display_formatter.formatters["text/html"]
        html.for_type(Finding, lambda finding: markup.render("result", [finding]))


class Screen:
    """One output of a cell, redrawn in place."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._shown: dict[str, Any] = {}

    def show(self, bundle: dict[str, Any]) -> None:
        from IPython.display import display

        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        elif bundle != self._shown:
            self._handle.update(bundle, raw=True)
        self._shown = bundle
