"""Comparing what two runs printed: for a job with no model, that may be all there is."""

import re

from ..records.process import Process
from ..records.recording import Recording
from .differences import Difference, rank_pairs

MOST_BYTES = 1 << 20
NUMBER = r"\d[\d.,:e+-]*"
# What changes from run to run in a healthy job: clocks, speeds, ids and temporary names.
INCIDENTAL = re.compile(
    r"\b(\w*time|elapsed|took|eta|duration|speed|throughput|mem(ory)?|pid|port|started|finished|wall)"
    rf"\w*\W{{0,4}}(at |in )?{NUMBER}"
    rf"|{NUMBER} ?([nµum]?s|secs?|seconds|min|\w+/s(ec)?|s/\w+|[KMG]i?B)\b"
    r"|\d+:\d\d(:\d\d)?([.,]\d+)?|\d{4}-\d\d-\d\d|\b1\d{9,18}(\.\d+)?|0x[0-9a-f]+|/tmp\S*|\S*tmp\w{8}\S*",
    re.IGNORECASE,
)
FROM_TORCH = re.compile(r"^(\[rank\d+\]:)?\[?[WIE]\d{3,4} |Warning: ")
DECIMAL = re.compile(r"\d+\.\d+")


def printed_difference(a: Recording, b: Recording, decimals_only: bool) -> Difference | None:
    """`names` lists the lines that differ."""
    for rank, x, y in rank_pairs(a, b):
        ours, theirs = (_comparable(process, decimals_only) for process in (x, y))
        lines = [line for (line, gist), (_, other) in zip(ours, theirs) if gist != other]
        if lines and len(ours) == len(theirs):  # with a line more or less, a timer or a warning is at work
            return Difference(None, rank, "printed output", [repr(line[:60]) for line in lines])
    return None


def _comparable(process: Process, decimals_only: bool) -> list[tuple[str, object]]:
    """Each line, with what in it should be the same in every run."""
    text = process.output.read(0, MOST_BYTES).decode(errors="replace")
    lines = [line for line in text.split("\n") if "\r" not in line and not FROM_TORCH.search(line)]
    steady = [INCIDENTAL.sub("", line) for line in lines]
    gists = [sorted(DECIMAL.findall(rest)) if decimals_only else rest for rest in steady]
    return [(line, gist) for line, gist in zip(lines, gists) if gist]
