"""graph-changed: two runs were compiled into different graphs."""

from ...records.events import Graph
from ...records.finding import Finding, count
from ...records.kinds import GRAPH_CHANGED
from ...records.recording import Recording

DIGEST_DIGITS = 4


def graphs_in_brief(recording: Recording) -> str:
    """Equal for runs that compiled the same graphs."""
    first = next(iter(recording.ranks.values()), None)
    graphs = first.all(Graph) if first else []
    if not graphs:
        return "none"
    digest = sum(int(graph.hash, 16) for graph in graphs) % 16**DIGEST_DIGITS
    ops = count(sum(graph.ops for graph in graphs), "op")
    return f"{len(graphs)} with {ops} ({digest:0{DIGEST_DIGITS}x})"


def applies(a: Recording, b: Recording) -> bool:
    """A run that was watched less has no graphs on record, whatever it compiled."""
    return a.info.watch == b.info.watch and graphs_in_brief(a) != graphs_in_brief(b)


def describe() -> Finding:
    return GRAPH_CHANGED.finding(
        "the runs were compiled into different graphs, which round differently",
        help="a hook or a graph break makes another program: keep it in both runs, "
        "or compare them in eager mode (lesson 04)",
    )
