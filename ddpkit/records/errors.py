"""The errors that a user can mend by changing what they handed us."""

from collections.abc import Iterator
from contextlib import contextmanager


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
