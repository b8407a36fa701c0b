"""Where the notebooks and the data are: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent

NOTEBOOKS = _ROOT / "notebooks"
DATA = _ROOT / "data"


def lessons() -> list[Path]:
    """The lesson notebooks, in the order of the course."""
    return sorted(NOTEBOOKS.glob("[0-9][0-9]*_*.ipynb"))


def number_of(lesson: Path) -> str:
    """Such as "03". A lesson that was put in between two others has a letter too, as "06b" has."""
    return lesson.name.partition("_")[0]
