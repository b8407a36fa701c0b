"""Where the notebooks and the data are: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE / "bundled" if (_HERE / "bundled").is_dir() else _HERE.parents[1]

NOTEBOOKS = _ROOT / "notebooks"
DATA = _ROOT / "data"


def lessons() -> list[Path]:
    """The lesson notebooks, in the order of the course."""
    return sorted(NOTEBOOKS.glob("[0-9][0-9]_*.ipynb"))
