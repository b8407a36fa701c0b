"""The figures of experiments: where the runs that they compared part.

An experiment leaves what it compared in `laboratory.exhibits`, under its question. The file here that has
the question's name draws that, with `draw(exhibit)`. A check's view and the report then show the figure.
"""

import importlib
from collections.abc import Mapping
from typing import Any

from ...records.questions import Question
from ..style import Picture


def figures(exhibits: Mapping[Question, Any]) -> list[Picture]:
    drawn = [
        importlib.import_module(f".{question.name}", __name__).draw(exhibit)
        for question, exhibit in exhibits.items()
    ]
    return [figure for figure in drawn if figure]
