"""The errors that a user can mend by changing what they handed us."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class BadInput(ValueError):
    """An argument, script or option that cannot be used. The message names the cause."""


class BadRecord(BadInput):
    """A folder that does not hold a readable run."""


@contextmanager
def writing(path: object) -> Iterator[None]:
    """A full disk is the user's to mend, and needs no traceback."""
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror or error}") from None


def check_writable(file: Path | None, script: Path | None = None) -> None:
    """Refuse before the job runs, so that its result is not lost afterwards."""
    if file is None:
        return
    if file.is_dir():
        raise BadInput(f"cannot write {file}: it is a folder")
    if not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
        raise BadInput(f"cannot write {file}: its folder is missing or read-only")
    if file.suffix == ".py" or (script and file.resolve() == script.resolve()):
        raise BadInput(f"will not write over the script {file}; name a file for the output")
