"""The `ddpkit` command. Each subcommand is a file with SUMMARY, `add_arguments` and `run`."""

import argparse
import signal
import sys
from importlib.metadata import version

from ..records.errors import BadInput
from ..records.printable import printable
from . import check, diagnose, doctor, explain, handouts, init, lab, report
from .results import BAD_USAGE

COMMANDS = {
    "check": check,
    "report": report,
    "diagnose": diagnose,
    "explain": explain,
    "lab": lab,
    "init": init,
    "doctor": doctor,
    "handouts": handouts,
}
KILLED_BY_SIGNAL = 128  # plus its number, as shells have it


def main(argv: list[str] | None = None) -> int:
    options = parse(sys.argv[1:] if argv is None else argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return int(options.command(options))
    except (BadInput, OSError) as error:
        print(printable(f"ddpkit: {error}"), file=sys.stderr)
        return BAD_USAGE
    except KeyboardInterrupt:
        return KILLED_BY_SIGNAL + signal.SIGINT


def parse(argv: list[str]) -> argparse.Namespace:
    parser, argv = build_parser(), lab.shield_jupyter_options(argv)
    given = parser.parse_args(check.shield_resume_args(argv))
    if getattr(given, "args", None):  # the script's own arguments stay as they were typed
        joined = given.args != argv[-len(given.args) :]
        if joined:
            return parser.parse_args(argv)
    return given


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ddpkit",
        description="Find out why a PyTorch DDP job hangs, drifts or will not reproduce.",
        epilog="Exit status: 0 no error found, 1 an error found, 2 bad usage or input, 3 inconclusive.",
    )
    parser.add_argument("--version", action="version", version=f"ddpkit {version('ddpkit')}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=command.SUMMARY, description=command.SUMMARY, allow_abbrev=False
        )
        subparser.set_defaults(command=command.run)
        command.add_arguments(subparser)
    return parser
