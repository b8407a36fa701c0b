"""What only the lessons need: the digits, questions, exercise checks and figures.

Names load on first use, so that a rank which only wants the digits does not import matplotlib.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..views.style import new_figure, rank_style
    from .checks import grade
    from .digits import accuracy, load_digits
    from .figures import draw_deliveries, draw_digits, draw_graphs
    from .questions import predict
    from .setting_up import check_parameters, find_compiler, work_in_scratch_folder

__all__ = [
    "accuracy",
    "check_parameters",
    "draw_deliveries",
    "draw_digits",
    "draw_graphs",
    "find_compiler",
    "grade",
    "load_digits",
    "new_figure",
    "predict",
    "rank_style",
    "work_in_scratch_folder",
]

_HOMES = {
    "..views.style": ["new_figure", "rank_style"],
    ".checks": ["grade"],
    ".digits": ["accuracy", "load_digits"],
    ".figures": ["draw_deliveries", "draw_digits", "draw_graphs"],
    ".questions": ["predict"],
    ".setting_up": ["check_parameters", "find_compiler", "work_in_scratch_folder"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
