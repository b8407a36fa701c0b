"""rank-failed and timed-out: who broke down of their own accord, and where the rest stood."""

import re
import signal

from ..records.events import Frame, Site
from ..records.finding import Finding, name_ranks
from ..records.process import Process
from ..records.recording import Ranks, Recording

MOST_STACKS = 4
LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|ncclRemoteError|remote process exited"
    r"|^DistNetworkError|Connection was likely closed|Socket closed|Socket unexpectedly closed"
)
# what a launcher raises on behalf of a child
RELAYED = ("ProcessRaisedException", "ProcessExitedException", "ChildFailedError")
ADVICE = {
    "OutOfMemoryError": "lower the batch size, or give each rank a GPU of its own",
    "Expected to have finished reduction": "an earlier backward() left parameters without a gradient, or was "
    "skipped; pass find_unused_parameters=True to DDP, or use every parameter",
    "environment variable RANK expected": "this script expects torchrun: pass --nproc-per-node N",
    "KeyError: 'RANK'": "this script expects torchrun: pass --nproc-per-node N",
    "KeyError: 'LOCAL_RANK'": "this script expects torchrun: pass --nproc-per-node N",
    "default process group twice": "launch has called init_process_group; pass init=False to do it yourself",
    "not have a deterministic implementation": "ddpkit.ops has replacements for the common ops (lesson 05)",
    "SIGKILL": "nothing in the job asked for this; the usual sender is the kernel, when memory runs out",
    "SIGSEGV": "this is a fault in native code, called from the line above",
}
CUDA_HINT = "this script needs CUDA; rehearse it on the CPU with `ddpkit check --on-cpu`"


def is_lost_connection(error: str) -> bool:
    return error.startswith(("RuntimeError", "Dist")) and bool(LOST_PEER.search(error))


def lost_a_peer(process: Process) -> bool:
    """Whether it failed only because another rank's end of a connection went away."""
    return is_lost_connection(process.last("end").get("error", ""))


def timed_out(process: Process) -> bool:
    """Whether the process group's own timeout ended it; NCCL's watchdog does that by aborting."""
    aborted = process.last("exit").get("code") == -signal.SIGABRT
    return aborted or bool(re.search(r"(?i)timed out|timeout", process.last("end").get("error", "")))


def culprits(ranks: Ranks) -> list[Process]:
    """The ranks that failed of their own accord, the first to fail first."""
    failed = [p for p in ranks.values() if p.state == "failed" and not lost_a_peer(p)]
    # A launcher terminates the others once one has failed, and workers of a dead rank go with it.
    own = [p for p in failed if p.last("end") or p.last("exit").get("code") not in (-signal.SIGTERM, None)]
    if not own and any(map(lost_a_peer, ranks.values())):  # then that is what the launcher ended them for
        return []
    return sorted(own or failed, key=lambda process: process.last("end").get("time", 0))


def parent_failure(recording: Recording) -> list[Process]:
    """The script or the command around the ranks, if it failed for a reason of its own."""
    around = [process for process in (recording.parent, recording.main) if process]
    failed = [process for process in around if process.state == "failed"]
    if not failed or (recording.ranks and failed[0].last("end").get("error", "").startswith(RELAYED)):
        return []
    if recording.info.get("command") and not failed[0].last("end").get("site"):
        # The command only passes on a status. The traceback is with one of the Pythons that it ran.
        raised = [p for p in recording.processes if p.state == "failed" and p.last("end").get("site")]
        failed = raised + failed
    return failed[:1]


def left_without_result(recording: Recording) -> list[Process]:
    """A script may exit with status 0, but a function has to return."""
    finished = [process for process in recording.ranks.values() if process.state == "finished"]
    return [p for p in finished if p.last("end").get("how") != "returned" and recording.info.get("function")]


def cause_of(process: Process) -> str:
    """What happened, to follow the rank's name."""
    end, code = process.last("end"), process.last("exit").get("code")
    if end.get("how") == "raised":
        return "raised " + str(end["error"]).strip().splitlines()[0][:300]
    if end:
        return f"exited with status {end['code']}" + (f": {end['error']}" if end["error"] else "")
    if code is None:
        return "ended without a trace"
    if code >= 0:
        return f"exited with status {code}"
    return "was killed by " + (
        signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    )


def stack_of(process: Process) -> Site:
    return tuple(Frame(*frame) for frame in process.last("stack").get("frames", ()))


def find(failed: list[Process], ranks: Ranks) -> Finding:
    first, end = failed[0], failed[0].last("end")
    alike = [process for process in failed if cause_of(process) == cause_of(first)]
    numbers = sorted(process.rank for process in alike if process.rank is not None)
    who = name_ranks(numbers) if numbers else "the script"
    if end.get("unmappable"):
        return Finding(
            "not-checked",
            "note",
            f"the rehearsal on the CPU stopped at {end['unmappable']}, which only a GPU can run",
            numbers,
            locations=first.locate(end["site"]),
            notes=[end["error"]],
            help="this is no fault of the script; check it on a GPU, without --on-cpu",
        )
    headline = f"{who} {cause_of(first)}".replace(
        " was killed", " were killed" if len(numbers) > 1 else " was killed"
    )
    finding = Finding("rank-failed", "error", headline, numbers, first.steps + 1 if first.steps else None)
    finding.locations = [at for p in alike for at in p.locate(p.last("end").get("site") or stack_of(p), 2)]
    if end.get("traceback"):
        finding.notes.append("traceback, outermost call first:\n" + end["traceback"])
    elif not end and (last_lines := first.output.tail(3)):
        finding.notes.append("its last output:\n" + "\n".join(last_lines))
    finding.notes += [f"rank {p.rank} {cause_of(p)}" for p in failed if p not in alike][:MOST_STACKS]
    if lost := [rank for rank, process in ranks.items() if lost_a_peer(process) and process not in failed]:
        finding.notes.append(f"{name_ranks(lost)} then lost the connection, which is only a consequence")
    advice = (text for sign, text in ADVICE.items() if sign in end.get("error", "") + headline)
    finding.help = (
        CUDA_HINT if end.get("wants_cuda") else next(advice, "mend this first; the others only waited for it")
    )
    return finding


def out_of_time(recording: Recording, waits: list[str]) -> Finding:
    limit = recording.info.get("timeout")
    stopped = (
        "was interrupted" if recording.info["outcome"] == "interrupted" else f"passed its {limit:g} s limit"
    )
    finding = Finding(
        "timed-out", "note", f"the job {stopped}, and no cause was proved", notes=waits[:MOST_STACKS]
    )
    stacks: dict[Site, list[Process]] = {}
    for process in recording.ranks.values() or recording.processes[:1]:
        if process.state not in ("finished", "step-limit"):
            stacks.setdefault(stack_of(process), []).append(process)
            finding.ranks += [] if process.rank is None else [process.rank]
            finding.locations += process.locate(stack_of(process))
    for stack, processes in stacks.items():
        numbers = [process.rank for process in processes if process.rank is not None]
        lines = [f"{frame.file}, line {frame.line}, in {frame.function}: {frame.source}" for frame in stack]
        inside = processes[0].last("stack").get("inside")
        lines = [*reversed(lines), *([f"then inside {inside}"] if inside else [])] or ["(it gave none)"]
        finding.notes.append(
            f"stack of {name_ranks(numbers) if numbers else 'the script'}:\n" + "\n".join(lines)
        )
    finding.help = (
        "a slow rank is not a fault: see what the rank that others wait for is doing, or allow more time"
    )
    return finding
