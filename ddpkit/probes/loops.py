"""Whether a call is still inside the loops that hold the training step. Only the source can tell."""

import ast
import linecache
from functools import lru_cache

from ..records.events import Site
from . import sites


def relation(call: Site, backward: Site) -> str:
    """Return "inner" for the innermost of those loops, "outer" for another, and "after" for none."""
    loops = [(f.file, lines) for f in backward for lines in _loops(f.file) if f.line in lines]
    inside = [any(frame.file == file and frame.line in lines for frame in call) for file, lines in loops]
    if not inside:
        return ""
    return "inner" if inside[0] else "outer" if any(inside) else "after"


@lru_cache(maxsize=64)
def _loops(file: str) -> list[range]:
    """The lines of each loop in a file, shortest first."""
    try:
        tree = ast.parse("".join(linecache.getlines(sites.path_of(file))))
    except SyntaxError:  # a cell may hold IPython's magics
        return []
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While)]
    return sorted((range(loop.lineno, (loop.end_lineno or 0) + 1) for loop in loops), key=len)
