"""From the numbers that a person typed to the lessons that they mean."""

from collections.abc import Sequence
from pathlib import Path

from ..notebook.files import lessons, number_of
from ..records.errors import BadInput


def chosen_lessons(numbers: Sequence[str]) -> list[Path]:
    """The lessons with these numbers, such as "3", "03" or "6b"; all of them for none."""
    return [_numbered(number) for number in numbers] or lessons()


def _numbered(typed: str) -> Path:
    for lesson in lessons():
        if typed.lower() in (number_of(lesson), number_of(lesson).removeprefix("0")):
            return lesson
    raise BadInput(f"there is no lesson {typed}; the lessons are {', '.join(map(number_of, lessons()))}")
