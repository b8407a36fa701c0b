"""What an attempt prints, kept apart from libraries' messages so that its grade can show it."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

MOST_LINES = 12  # of each rank

_lines: ContextVar[list[str]] = ContextVar("printed lines")


@contextlib.contextmanager
def collected() -> Iterator[list[str]]:
    """The lines of the latest run that printed any."""
    token = _lines.set([])
    try:
        yield _lines.get()
    finally:
        _lines.reset(token)


def keep(by_rank: Sequence[str]) -> None:
    lines = []
    for rank, text in enumerate(by_rank):
        own = text.splitlines()
        own = ["…", *own[-MOST_LINES:]] if len(own) > MOST_LINES else own
        lines += [f"[rank {rank}] {line}" for line in own]
    if lines:
        _lines.get([])[:] = lines


@contextlib.contextmanager
def overheard(job: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """The job with its prints sent to files, which outlast a rank that hangs."""
    with tempfile.TemporaryDirectory(prefix="ddpkit-printed-") as folder:
        yield partial(_print_to_file, Path(folder), job)
        texts = {int(file.name): file.read_text("utf-8", "replace") for file in Path(folder).iterdir()}
        keep([texts.get(rank, "") for rank in range(max(texts, default=0) + 1)])


def _print_to_file(folder: Path, job: Callable[..., Any], rank: int, world_size: int, *args: Any) -> Any:
    path = folder / str(rank)
    with path.open("w", buffering=1, encoding="utf-8") as file, contextlib.redirect_stdout(file):
        return job(rank, world_size, *args)
