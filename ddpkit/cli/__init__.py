"""The `ddpkit` command."""

import argparse
import json
import os
import signal
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..api.check import DEFAULT_STEPS, REHEARSED_GPUS, Options, investigate, prepare
from ..api.verdict import BAD_USAGE, EXIT_STATUS, Report, check_writable
from ..course.commands import add_course_commands, with_lab_arguments
from ..records import store
from ..records.errors import BadInput, writing
from ..views.live import check_view
from .diagnose import diagnose_folders


def main(argv: list[str] | None = None) -> int:
    options = _parser().parse_args(with_lab_arguments(sys.argv[1:] if argv is None else argv))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return int(options.command(options))
    except (BadInput, OSError) as error:
        print(f"ddpkit: {error}", file=sys.stderr)
        return BAD_USAGE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ddpkit",
        description="Find out why a PyTorch DDP job hangs, drifts or will not reproduce.",
        epilog="Exit status: 0 no error found, 1 an error found, 2 bad usage or input, 3 inconclusive.",
    )
    parser.add_argument("--version", action="version", version=f"ddpkit {version('ddpkit')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Any, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(command=command)
        return subparser

    _add_check_options(add("check", _check, "run a script or a launch command unmodified, and diagnose it"))
    report = add("report", _report, "check a script, and write the evidence as one web page")
    report.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.html", help="the page")
    report.add_argument("--world-sizes", metavar="2,4", help="check it with each of these numbers of ranks")
    _add_check_options(report)
    diagnose = add("diagnose", _diagnose, "diagnose a recorded or saved run, or compare two")
    diagnose.add_argument("--json", type=Path, metavar="FILE", help="also write the findings as JSON")
    diagnose.add_argument("folder", type=Path, metavar="DIR")
    diagnose.add_argument("other", type=Path, metavar="OTHER_DIR", nargs="?")
    add_course_commands(add)
    return parser


def _add_check_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--nproc-per-node",
        "--nproc_per_node",
        metavar="N",
        help="start N ranks (or gpu, cpu, auto) as torchrun would; without it, start as python would",
    )
    add("--standalone", action="store_true", help="as in torchrun; a check always runs on one machine")
    add("--nnodes", choices=["1", "1:1"], help=argparse.SUPPRESS)
    add("--master-port", "--master_port", help=argparse.SUPPRESS)  # we bind a free port ourselves
    add(
        "--steps",
        type=int,
        default=DEFAULT_STEPS,
        metavar="N",
        help="stop after N optimizer steps; 0 for no limit (default: %(default)s)",
    )
    add(
        "--repeats",
        type=int,
        default=2,
        metavar="N",
        help="runs to compare; 1 leaves reproducibility unchecked (default: %(default)s)",
    )
    add("--save", type=Path, metavar="DIR", help="save each run made, in DIR/1, DIR/2, ...")
    add("--timeout", type=float, metavar="S", help="stop a run after S seconds and show every rank's stack")
    add("--in-place", "--in_place", action="store_true", help="let the job change existing files")
    add("--verbose", action="store_true", help="stream the job's own output")
    add("--ignore", action="append", default=[], metavar="KIND", help="accept this kind of finding")
    add("--on-cpu", "--on_cpu", action="store_true", help="rehearse a CUDA script on the CPU")
    add("--cold", action="store_true", help="start new interpreters, with nothing imported ahead")
    add("--json", type=Path, metavar="FILE", help="also write the findings as JSON")
    add("-m", "--module", action="store_true", help="SCRIPT names a module, as in python -m")
    add("script", metavar="SCRIPT", help="a script; or, after --, any command that starts ranks")
    add(
        "args",
        nargs=argparse.REMAINDER,
        metavar="ARGS",
        help="the script's own; {local_rank} is filled in for each rank",
    )


def _ranks_for(given: str | None, on_cpu: bool) -> int | None:
    """The values that torchrun takes for --nproc-per-node."""
    if given is None or given.strip().lstrip("-").isdecimal():
        return None if given is None else int(given)
    if given not in ("gpu", "cpu", "auto"):
        raise BadInput(f"--nproc-per-node must be a number, gpu, cpu or auto, not {given!r}")
    import torch

    gpus = REHEARSED_GPUS if on_cpu else torch.cuda.device_count()
    if given == "gpu" and not gpus:
        raise BadInput("--nproc-per-node gpu finds no GPU; add --on-cpu to rehearse the job on the CPU")
    return gpus if gpus and given != "cpu" else os.cpu_count() or 1


def _read_target(options: argparse.Namespace) -> None:
    options.nproc_per_node = _ranks_for(options.nproc_per_node, options.on_cpu)
    if options.module:
        options.script = f"-m {options.script}"


def _check(options: argparse.Namespace) -> int:
    _read_target(options)
    checking = Options(
        options.repeats, options.steps, options.on_cpu, options.in_place, options.verbose, options.ignore
    )
    launching = {"world_size": options.nproc_per_node, "timeout": options.timeout, "cold": options.cold}
    job = prepare(options.script, checking, {"args": options.args, **launching})
    check_writable(options.json, job.script)
    if options.save:
        store.numbered_runs(options.save)  # refuses a folder that it could not save to
    with check_view(options.verbose) as view:
        report = investigate(job, checking, view)
    status = _publish(report, options.json)
    if options.save:
        with writing(options.save):
            report.save_runs(options.save)
    return status


def _report(options: argparse.Namespace) -> int:
    from ..report.writing import plan_from, write_report

    _read_target(options)
    return write_report(plan_from(options), options.output)


def _diagnose(options: argparse.Namespace) -> int:
    check_writable(options.json)
    return _publish(diagnose_folders(options.folder, options.other), options.json)


def _publish(report: Report, json_file: Path | None) -> int:
    try:
        if json_file:
            with writing(json_file):
                json_file.write_text(json.dumps(report.to_dict(), indent=2) + "\n", encoding="utf-8")
    finally:
        print(report)
    return EXIT_STATUS[report.verdict]
