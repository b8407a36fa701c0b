"""The workshop's part of the `ddpkit` command: lab, init, doctor and handouts."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from .executing import LessonFailed
from .handouts import export_course
from .workspace import DEFAULT_FOLDER, copy_course, open_lab


def add_course_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    """`add(name, function, summary)` makes a command and returns its parser."""
    lab = add("lab", _lab, "copy the lessons to DIR if they are missing, and open JupyterLab")
    lab.usage = "ddpkit lab [DIR] [JUPYTER_OPTIONS ...]"
    lab.add_argument(
        "arguments",
        nargs="*",
        metavar="DIR",
        help=f"default: {DEFAULT_FOLDER}; options after it, such as --no-browser, go to JupyterLab",
    )
    init = add("init", _init, "copy the lessons and data to DIR, never overwriting a file")
    init.add_argument("folder", type=Path, metavar="DIR")
    add("doctor", _doctor, "say whether this machine can run the workshop")
    handouts = add("handouts", _handouts, "run the lessons and export them as HTML that works offline")
    handouts.add_argument("folder", type=Path, metavar="DIR")
    handouts.add_argument("--solutions", action="store_true", help="include the exercises' solutions")
    handouts.add_argument("--lessons", default="", metavar="1,2", help="only these lessons (default: all)")


def with_lab_arguments(argv: list[str]) -> list[str]:
    """Keep argparse from reading JupyterLab's options as ours."""
    if argv[:1] == ["lab"] and argv[1:] and not {"-h", "--help", "--"} & {argv[1]}:
        return ["lab", "--", *argv[1:]]
    return argv


def _lab(options: argparse.Namespace) -> int:
    open_lab(options.arguments)


def _init(options: argparse.Namespace) -> int:
    print(copy_course(options.folder))
    return 0


def _doctor(options: argparse.Namespace) -> int:
    from ..cli.doctor import examine

    return examine()


def _handouts(options: argparse.Namespace) -> int:
    try:
        index = export_course(options.folder, options.lessons.replace(",", " ").split(), options.solutions)
    except LessonFailed as error:
        print(f"ddpkit: {error}", file=sys.stderr)
        return 1
    print(f"wrote {index}")
    return 0
