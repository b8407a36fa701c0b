"""`ddpkit handouts DIR`."""

import argparse
import sys
from pathlib import Path

from ..course.executing import LessonFailed
from ..course.handouts import export_course

SUMMARY = "run the lessons and export them as HTML that works offline"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--solutions", action="store_true", help="include the exercises' solutions")
    parser.add_argument("--lessons", default="", metavar="1,6b", help="only these lessons (default: all)")


def run(given: argparse.Namespace) -> int:
    try:
        index = export_course(given.folder, given.lessons.replace(",", " ").split(), given.solutions)
    except LessonFailed as error:
        print(f"ddpkit: {error}", file=sys.stderr)
        return 1
    print(f"wrote {index}")
    return 0
