"""Whether a record holds all that its job did. What it lacks can hide any fault."""

from collections.abc import Iterator

from ..records.finding import Finding, name_ranks
from ..records.recording import Recording


def missing_ranks(recording: Recording) -> list[int]:
    return [rank for rank in range(recording.world_size) if rank not in recording.ranks]


def unfinished_ranks(recording: Recording) -> list[int]:
    return [rank for rank, process in recording.ranks.items() if process.state == "running"]


def cut_ranks(recording: Recording) -> list[int]:
    """The ranks that went on after their journal had stopped."""
    return sorted({rank for ranks in recording.rounds for rank, process in ranks.items() if process.is_cut})


def unrecorded_ranks(recording: Recording) -> list[int]:
    """The ranks whose record is missing or stops early, in a job that is over."""
    return sorted({*missing_ranks(recording), *unfinished_ranks(recording), *cut_ranks(recording)})


def is_whole(recording: Recording) -> bool:
    """Whether the job was watched, and every rank's record goes on to its end."""
    return recording.info.get("watch") != "off" and not unrecorded_ranks(recording)


def not_whole(ranks: list[int]) -> Finding:
    return Finding(
        "not-checked",
        "note",
        f"the record of {name_ranks(ranks)} is not whole, so what the job did after it stops was not checked",
        ranks,
        help="make room in the temporary folder (TMPDIR), lift any `ulimit -f`, and run the job again",
    )


def gaps_in_saved(recording: Recording) -> Iterator[Finding]:
    """What the findings that were saved with a run cannot say of it."""
    if recording.info.get("watch") == "off":
        headline = 'nothing was checked: the job ran with watch="off"'
        yield Finding("not-checked", "note", headline, help='launch it with watch="steps"')
    ranks = unrecorded_ranks(recording)
    if ranks and recording.info.get("outcome") in ("finished", "step-limit"):
        yield not_whole(ranks)
