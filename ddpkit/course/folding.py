"""In a handout, what answers a question stays folded until the reader asks for it."""

import copy
import re
from collections.abc import Iterator, Sequence
from typing import Any

# nbconvert cleans the HTML of raw cells, so they hold marks, which become tags in the finished page.
OPEN, CLOSE = "ddpkit-fold-opens", "ddpkit-fold-closes"
OPENING_TAGS = '<details class="answer"><summary>Once you have predicted, see what happens</summary>'


def fold_at_marks(page: str) -> str:
    return page.replace(OPEN, OPENING_TAGS).replace(CLOSE, "</details>")


def with_answers_marked(cells: Sequence[Any]) -> list[Any]:
    """A fold runs from the first output after a question to the next heading or question."""
    shown = []
    is_asked = is_folding = False
    for cell in _cut_at_headings(cells):
        is_question = cell.cell_type == "code" and cell.source.startswith("predict(")
        is_heading = cell.cell_type == "markdown" and cell.source.startswith("## ")
        if is_question or is_heading:
            shown += [_mark(CLOSE), cell] if is_folding else [cell]
            is_asked, is_folding = is_question, False
        elif is_asked and cell.get("outputs"):
            code, outputs = copy.deepcopy(cell), copy.deepcopy(cell)
            code.outputs = []
            outputs.metadata["transient"] = {"remove_source": True}
            outputs.id += "-outputs"
            shown += [code, _mark(OPEN), outputs]
            is_asked, is_folding = False, True
        else:
            shown.append(cell)
    return [*shown, _mark(CLOSE)] if is_folding else shown


def _cut_at_headings(cells: Sequence[Any]) -> Iterator[Any]:
    from nbformat.v4 import new_markdown_cell

    for cell in cells:
        if cell.cell_type == "markdown":
            yield from (new_markdown_cell(part) for part in re.split(r"(?m)^(?=## )", cell.source) if part)
        else:
            yield cell


def _mark(text: str) -> Any:
    from nbformat.v4 import new_raw_cell

    return new_raw_cell(text)
