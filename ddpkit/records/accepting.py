"""Accepting a finding, with `--ignore KIND` or a comment `# ddpkit: ignore[KIND]` on one of its lines."""

import dataclasses
import re
from collections.abc import Collection, Iterable

from .errors import BadInput
from .finding import Finding
from .kinds import kind_named

IGNORE_COMMENT = re.compile(r"#.*\bddpkit:\s*ignore\s*\[([^\]]*)\]")
ACCEPTED = "accepted by "


def named_kinds(given: str | Iterable[str]) -> list[str]:
    """Kinds as a user types them: "data-overlap", "data_overlap, hash-order", or a list of such."""
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list | tuple | set | frozenset) or not all(isinstance(t, str) for t in texts):
        raise BadInput(f"ignore must be a kind of finding or a list of them, not {given!r}")
    return [kind_named(name).name for text in texts for name in _names_in(text)]


def _names_in(text: str) -> list[str]:
    return text.lower().replace("_", "-").replace(",", " ").split()


def accepted(finding: Finding, ignored: Collection[str] = ()) -> Finding:
    """The finding as a note that says so, if a flag or a comment accepts it; otherwise as it is."""
    if is_accepted(finding):
        return finding
    means = []
    if finding.kind in ignored:
        means.append(f"--ignore {finding.kind}")
    for at in finding.locations:
        comment = IGNORE_COMMENT.search(at.source)
        if comment and finding.kind in _names_in(comment[1]):
            means.append(f"the comment at {at}")
    if not means:
        return finding
    return dataclasses.replace(finding, severity="note", notes=[*finding.notes, ACCEPTED + means[0]])


def is_accepted(finding: Finding) -> bool:
    return any(note.startswith(ACCEPTED) for note in finding.notes)
