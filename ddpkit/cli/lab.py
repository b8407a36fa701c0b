"""`ddpkit lab`."""

import argparse

from ..course.workspace import DEFAULT_FOLDER, open_lab

SUMMARY = "copy the lessons to DIR if they are missing, and open JupyterLab"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ddpkit lab [DIR] [JUPYTER_OPTIONS ...]"
    parser.add_argument(
        "arguments",
        nargs="*",
        metavar="DIR",
        help=f"default: {DEFAULT_FOLDER}; options after it, such as --no-browser, go to JupyterLab",
    )


def run(given: argparse.Namespace) -> int:
    open_lab(given.arguments)


def shield_jupyter_options(argv: list[str]) -> list[str]:
    """Keep argparse from reading JupyterLab's options as ours."""
    if len(argv) > 1 and argv[0] == "lab" and argv[1] not in ("-h", "--help", "--"):
        return ["lab", "--", *argv[1:]]
    return argv
