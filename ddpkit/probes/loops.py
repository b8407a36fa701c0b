"""Where a call stands in relation to the training loop. Only the source can tell."""

import ast
import linecache
from functools import lru_cache

from ..records.calls import Site
from . import sites

KINDS = {"loop": (ast.For, ast.While), "if": (ast.If,)}


def relation(call: Site, backward: Site) -> str:
    """One of: in the "inner" loop, in a "branch" of its own, in an "outer" loop, or "after" them all."""
    inside = [_holds(block, call) for block in _blocks(backward, "loop")]
    if not inside or inside[0]:
        return "inner" if inside else ""
    if not all(_holds(block, backward) for block in _blocks(call, "if")):
        return "branch"
    return "outer" if any(inside) else "after"


def _holds(block: tuple[str, range], site: Site) -> bool:
    return any(frame.file == block[0] and frame.line in block[1] for frame in site)


def _blocks(site: Site, kind: str) -> list[tuple[str, range]]:
    """The file and lines of each such statement around a site, innermost first."""
    return [(f.file, lines) for f in site for lines in _statements(f.file, kind) if f.line in lines]


@lru_cache(maxsize=64)
def tree_of(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(sites.path_of(file))))
    except SyntaxError:  # a cell may hold IPython's magics
        return ast.parse("")


@lru_cache(maxsize=64)
def _statements(file: str, kind: str) -> list[range]:
    nodes = ast.walk(tree_of(file))
    found = [node for node in nodes if isinstance(node, ast.stmt) and type(node) in KINDS[kind]]
    return sorted((range(node.lineno, (node.end_lineno or 0) + 1) for node in found), key=len)
