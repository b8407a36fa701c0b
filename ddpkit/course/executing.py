"""Run a lesson under papermill, and keep only what reads well unexecuted."""

import logging
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..notebook.files import NOTEBOOKS
from ..notebook.kernel import need_lab_extra, own_kernel

KERNEL = {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"}
STATIC_TYPES = ("text/plain", "text/html", "image/png")
TIME_TAKEN = r" after \d+\.\d s"
BUILD_FOLDER = r"(?<=\[)/[\w./+-]+/(?=\w+\.(?:cc|cpp|h):\d+\])"  # torch's, with which Gloo's errors begin
CHECKOUT = re.escape(f"{NOTEBOOKS.parent}/") + "(?=notebooks/)"
INCIDENTAL = re.compile(f"{TIME_TAKEN}|{BUILD_FOLDER}|{CHECKOUT}")


class LessonFailed(RuntimeError):
    """A cell of a lesson raised."""


def execute(lesson: Path, parameters: Mapping[str, Any] | None = None, kernel: Any = None) -> Any:
    """Run a lesson and return it with its outputs. The file is left as it is.

    It gets a new kernel in a folder of its own, unless `kernel` is the manager of one that is running.
    """
    need_lab_extra("papermill")
    import papermill

    logging.getLogger("papermill").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="ddpkit-course-") as folder, own_kernel() as manager:
        try:
            notebook = papermill.execute_notebook(
                shutil.copy(lesson, folder),
                None,
                dict(parameters or {}),
                cwd=folder,
                progress_bar=False,
                km=kernel,
                kernel_manager_class=manager,
                start_timeout=180,
                extra_arguments=["--log-level=CRITICAL"],  # papermill's way of ending it logs an error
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
                kinds = [kind for kind in STATIC_TYPES if kind in output.data]
                if "image/png" in kinds and "text/html" in kinds:
                    kinds.remove("text/html")  # the same figure again
                output.data = {kind: INCIDENTAL.sub("", output.data[kind]) for kind in kinds}
            if outputs and output.output_type == "stream" and outputs[-1].get("name") == output.name:
                outputs[-1].text += output.text  # how a stream was cut up is a matter of timing
            else:
                outputs.append(output)
        if cell.cell_type == "code":
            cell.outputs = outputs
    return notebook
