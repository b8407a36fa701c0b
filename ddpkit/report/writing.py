"""`ddpkit report`: run notebooks/report.ipynb with papermill, in the interpreter that runs us."""

import argparse
import dataclasses
import json
import logging
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from ..api.verdict import EXIT_STATUS
from ..course.executing import need_lab_extra, own_kernel
from ..launching.guarding.guard import recover
from ..launching.job import MOST_RANKS
from ..notebook.files import NOTEBOOKS
from ..notebook.parameters import list_of, whole
from ..records.errors import BadInput
from ..records.files import FileChanges
from ..records.printable import printable
from .evidence import Plan

SAME_AS_CHECK = ("args", "repeats", "steps", "timeout", "on_cpu", "cold", "in_place", "verbose", "ignore")


def plan_from(options: argparse.Namespace) -> Plan:
    sizes = None if options.nproc_per_node is None else [options.nproc_per_node]
    if options.world_sizes is not None:
        if sizes:
            raise BadInput("give --world-sizes or --nproc-per-node, not both")
        try:
            sizes = list_of(whole(1, MOST_RANKS))(options.world_sizes)
        except ValueError as expected:
            raise BadInput(f"--world-sizes must be {expected}, not {options.world_sizes!r}") from None
    return Plan(
        script=options.script,
        world_sizes=sizes,
        save=options.save and str(options.save),
        html_file=None,
        json_file=options.json and str(options.json),
        **{name: getattr(options, name) for name in SAME_AS_CHECK},
    )


def write_report(plan: Plan, html_file: Path) -> int:
    """Leave the page, the JSON and the executed notebook side by side. Return `check`'s exit status."""
    if html_file.suffix not in (".html", ".htm"):
        raise BadInput(f"the report is a web page, so its name must end in .html, not {html_file}")
    notebook, json_file = _beside(html_file, ".ipynb"), Path(plan.json_file or _beside(html_file, ".json"))
    plan = dataclasses.replace(plan, html_file=str(html_file), json_file=str(json_file))
    sizes = len(plan.jobs())
    if plan.in_place and plan.repeats * sizes > 1:
        warning = (
            f"{plan.script} will run {plan.repeats * sizes} times, and more if the runs differ, with all its "
            "side effects, such as checkpoints. To run it once for each world size, pass --repeats 1."
        )
        print(printable(warning), file=sys.stderr)
    _put_files_back()
    try:
        failure = _execute(dataclasses.asdict(plan), notebook)
    finally:
        _put_files_back()  # an interrupt ends the kernel, perhaps before it has done so itself
    if failure:
        print(printable(f"ddpkit: no report was written: {failure}; see {notebook}"), file=sys.stderr)
        return EXIT_STATUS["inconclusive"]
    written = json.loads(json_file.read_bytes())
    for checked in written["world_sizes"]:
        for finding in checked["findings"]:
            print(printable(f"{finding['severity']}[{finding['kind']}]: {finding['headline']}"))
        print(printable("\n".join([*FileChanges(**checked["files"]).lines(), checked["summary"]])))
    print(f"wrote {html_file}, {json_file} and {notebook}")
    return EXIT_STATUS[written["verdict"]]


def _put_files_back() -> None:
    recover(Path.cwd().resolve(), lambda message: print(printable(message), file=sys.stderr))


def _beside(html_file: Path, suffix: str) -> Path:
    """The user did not name this file, so only what an earlier report left there may be replaced."""

    def names() -> Iterator[Path]:
        yield html_file.with_suffix(suffix)
        yield from (html_file.with_suffix(f".{number}{suffix}") for number in count(2))

    return next(path for path in names() if not path.exists() or _is_from_a_report(path))


def _is_from_a_report(path: Path) -> bool:
    try:
        content = json.loads(path.read_bytes())
        if path.suffix == ".ipynb":
            return "html_file" in content["metadata"]["papermill"]["parameters"]
        return "world_sizes" in content and content["command"].startswith("ddpkit report")
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False


def _execute(parameters: dict[str, Any], executed: Path) -> str:
    """Return why the notebook did not reach its end, or nothing."""
    need_lab_extra("papermill")
    import papermill

    def verbatim(path: Path) -> str:  # papermill fills in {names} in its paths
        return str(path.absolute()).replace("{", "{{").replace("}", "}}")

    verbose = parameters["verbose"]
    logging.getLogger("papermill").setLevel(logging.ERROR)
    try:
        with own_kernel() as manager:
            papermill.execute_notebook(
                verbatim(NOTEBOOKS / "report.ipynb"),
                verbatim(executed),
                parameters,
                kernel_name="python3",
                kernel_manager_class=manager,
                extra_arguments=["--log-level=CRITICAL"],  # or an interrupt brings a traceback of its own
                start_timeout=600,
                progress_bar=False if verbose else {"desc": "report", "leave": False},
                stdout_file=sys.stdout if verbose else None,
                log_output=verbose,
            )
    except papermill.PapermillExecutionError as error:
        if error.ename == BadInput.__name__:
            raise BadInput(error.evalue) from None
        return f"{error.ename}: {error.evalue}"
    except RuntimeError as error:
        return f"the notebook's kernel did not start, or was ended ({error})"
    return ""
