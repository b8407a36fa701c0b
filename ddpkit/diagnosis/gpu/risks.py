"""Notes on a single run: flags that the ranks did not get, and ops that will vary on a GPU."""

from collections.abc import Iterator
from typing import Any

from ...records.events import Event, Op
from ...records.finding import Finding, few, name_ranks
from ...records.process import Process
from ...records.recording import Recording
from .table import Row, lookup

DETERMINISM_FLAGS = ("deterministic_algorithms", "cudnn.deterministic")


def flags_not_inherited(recording: Recording) -> Iterator[Finding]:
    launcher: dict[str, Any] = recording.parent.flags if recording.parent else recording.info.launcher_flags
    lacking = {
        flag: [rank for rank, process in recording.ranks.items() if process.flags.get(flag) is False]
        for flag in DETERMINISM_FLAGS
        if launcher.get(flag)
    }
    ranks = sorted({rank for found in lacking.values() for rank in found})
    if ranks:
        flags = " and ".join(flag for flag, found in lacking.items() if found)
        yield Finding(
            "flags-not-inherited",
            "note",
            f"the launching process has {flags} on, but {name_ranks(ranks)} ran without",
            ranks,
            help="a rank is a new process: set flags inside it, as ddpkit.seed_everything does (lesson 01)",
        )


def gpu_predictions(recording: Recording) -> Iterator[Finding]:
    version = recording.environment.get("torch", "")
    findings: dict[tuple[str, str], Finding] = {}
    convolutions: list[tuple[Process, Event]] = []
    for process in recording.ranks.values():
        for op in process.all(Op):
            if "convolution" in op.name and op.flags["cudnn.benchmark"]:
                convolutions.append((process, op))
            row = lookup(op.name, op.arguments, version)
            if row and (fate := _fate(row, op.flags)):
                _add(findings.setdefault((row.name, fate), _prediction(row, fate)), process, op)
    yield from findings.values()
    if convolutions:
        headline = "on CUDA, cudnn.benchmark = True may pick other convolution algorithms in each run"
        finding = _note(headline, "set torch.backends.cudnn.benchmark = False")
        for process, op in convolutions:
            _add(finding, process, op)
        yield finding


def _fate(row: Row, flags: dict[str, Any]) -> str:
    strict = flags["deterministic_algorithms"] and not flags["deterministic_warn_only"]
    if row.with_flag == "raises" and strict:
        return "will raise, as it has no deterministic version"
    if row.with_flag == "raises":
        return "will vary, and has no deterministic version" * row.varies
    covered = strict if row.strict_only else flags["deterministic_algorithms"]
    return (
        ""
        if covered or (row.cudnn and flags["cudnn.deterministic"])
        else "will vary unless deterministic algorithms are on" * row.varies
    )


def _prediction(row: Row, fate: str) -> Finding:
    if row.with_flag != "raises":
        advice = "call torch.use_deterministic_algorithms(True) in every rank"
    else:
        advice = (
            f"use {row.replacement} instead" if row.replacement else "run this op on the CPU, or replace it"
        )
    return _note(f"on CUDA, {row.name} {fate}", advice)


def _note(headline: str, advice: str) -> Finding:
    known = (
        "a prediction from the ops that this job ran and its flags; it was not measured, "
        "and the op repeats if no two additions meet"
    )
    return Finding(
        "gpu-nondeterministic-op",
        "note",
        headline,
        notes=[known],
        help=advice + " (lesson 05)",
        basis="predicted",
    )


def _add(finding: Finding, process: Process, op: Event) -> None:
    if process.rank is not None and process.rank not in finding.ranks:
        finding.ranks.append(process.rank)
    finding.locations = few(finding.locations + process.locate(op.site))
