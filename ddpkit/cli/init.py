"""`ddpkit init DIR`."""

import argparse
from pathlib import Path

from ..course.workspace import copy_course

SUMMARY = "copy the lessons and data to DIR, never overwriting a file"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")


def run(given: argparse.Namespace) -> int:
    print(copy_course(given.folder))
    return 0
