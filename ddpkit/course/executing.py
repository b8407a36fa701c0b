"""Run a lesson under papermill, and keep only what reads well unexecuted."""

import importlib.util
import logging
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..records.errors import BadInput
from .files import lessons

KERNEL = {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"}
STATIC_TYPES = ("text/plain", "text/html", "image/png")


class LessonFailed(RuntimeError):
    """A cell of a lesson raised."""


def need_lab_extra(*modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise BadInput(
            f"this needs {' and '.join(missing)}; install the lab extra: pip install 'ddpkit[lab]'"
        )


def chosen_lessons(numbers: Sequence[str]) -> list[Path]:
    """The lessons with these numbers, such as "3" or "03"; all of them for none."""
    by_number = {path.name[:2]: path for path in lessons()}
    for number in numbers:
        if number.zfill(2) not in by_number:
            raise BadInput(f"there is no lesson {number}; the lessons are {', '.join(by_number)}")
    return [by_number[number.zfill(2)] for number in numbers] or list(by_number.values())


def execute(lesson: Path, parameters: Mapping[str, Any] | None = None) -> Any:
    """The notebook after a run in a folder of its own. The file is left as it is."""
    need_lab_extra("papermill")
    import papermill

    logging.getLogger("papermill").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="ddpkit-course-") as folder:
        copy = shutil.copy(lesson, folder)
        try:
            notebook = papermill.execute_notebook(
                copy, None, dict(parameters or {}), cwd=folder, progress_bar=False, start_timeout=180
            )
        except papermill.PapermillExecutionError as error:
            raise LessonFailed(
                f"{lesson.name} failed in cell {error.exec_count}: {error.ename}: {error.evalue}"
            ) from error
    return tidied(notebook)


def tidied(notebook: Any) -> Any:
    """Drop timestamps, widget state and whatever else belongs to one run on one machine."""
    notebook.metadata = {"kernelspec": KERNEL, "language_info": {"name": "python"}}
    for cell in notebook.cells:
        cell.metadata = {name: value for name in ("tags", "jupyter") if (value := cell.metadata.get(name))}
        outputs: list[Any] = []
        for output in cell.get("outputs", []):
            if "data" in output:
                output.data = {kind: value for kind, value in output.data.items() if kind in STATIC_TYPES}
            if outputs and output.output_type == "stream" and outputs[-1].get("name") == output.name:
                outputs[-1].text += output.text  # how a stream was cut up is a matter of timing
            else:
                outputs.append(output)
        if cell.cell_type == "code":
            cell.outputs = outputs
    return notebook
