"""What two runs show together: their first difference, its likely cause, and what else was unlike."""

from dataclasses import dataclass
from typing import Any

from ..records.finding import Finding, count
from ..records.recording import Recording
from . import randomness
from .differences import Difference, first_difference
from .first_op import DifferingOp, extra_random_ops, first_differing_op
from .passes import where

# With any of these unlike, equal inputs may rightly give other outputs.
NOT_ARITHMETIC = ("argument", "compiled graphs", "script")


@dataclass
class Contrast:
    difference: Difference | None
    op: DifferingOp | None
    settings: dict[str, tuple[Any, Any]]


def contrast(a: Recording, b: Recording) -> Contrast:
    difference, op = first_difference(a, b), None
    if difference and difference.stage != "number of ranks":
        most = max(process.steps for process in a.ranks.values())
        step = (
            most
            if difference.step is None or difference.stage == "logged value"
            else max(difference.step - 1, 0)
        )
        op = (
            first_differing_op(a, b, step)
            if difference.stage not in ("logged value", "result")
            else _earliest(a, b, step)
        )
    if difference and op:
        difference.op, difference.module, difference.backward = (
            op.op["name"],
            op.op["module"],
            op.op["backward"],
        )
        difference.location = next(iter(op.process.locate(op.op["site"])), difference.location)
    ours, theirs = settings_of(a), settings_of(b)
    unlike = {
        name: (ours.get(name), theirs.get(name))
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    }
    return Contrast(difference, op, unlike)


def _earliest(a: Recording, b: Recording, last_step: int) -> DifferingOp | None:
    """A logged value or a result may come from any step."""
    found = [op for op in (first_differing_op(a, b, step) for step in {0, last_step}) if op]
    return min(found, key=lambda op: (not op.is_source, op.step), default=None)


def graphs_of(recording: Recording) -> list[dict[str, Any]]:
    return next(iter(recording.ranks.values())).events["graph"] if recording.ranks else []


def settings_of(recording: Recording) -> dict[str, Any]:
    environment = recording.environment
    variables = {
        name: value for name, value in environment.pop("variables", {}).items() if "_NUM_THREADS" not in name
    }
    graphs = graphs_of(recording)
    digest = sum(int(graph["hash"], 16) for graph in graphs) % 16**4
    return {
        "world size": recording.world_size,
        "placement": recording.info.get("placement"),
        "script": recording.info.get("sha256", "")[:12],
        "arguments": " ".join(recording.info.get("args", ())),
        **{f"argument {name}": value for name, value in recording.info.get("arguments", {}).items()},
        **(next(iter(recording.ranks.values())).flags if recording.ranks else {}),
        **environment,
        **variables,
        "compiled graphs": f"{len(graphs)} with {count(sum(g['ops'] for g in graphs), 'op')} ({digest:04x})"
        if graphs
        else "none",
    }


def findings_for(a: Recording, b: Recording, found: Contrast) -> list[Finding]:
    return ([_cause(a, b, found, found.difference)] if found.difference else []) + gaps(a, b)


def gaps(a: Recording, b: Recording) -> list[Finding]:
    """What comparing these two runs cannot show."""
    findings = []
    seeds = [run.info.get("hash_seeds") for run in (a, b)]
    pinned = [run.environment.get("variables", {}).get("PYTHONHASHSEED", "random") for run in (a, b)]
    if (seeds[0] and seeds[0] == seeds[1]) or pinned[0] == pinned[1] != "random":
        findings.append(
            Finding("not-checked", "note", "hash order was not checked: the runs shared their hash seeds")
        )
    if {a.info.get("watch"), b.info.get("watch")} & {"off", "collectives"}:
        headline = "weights, batches and gradients were not compared, only logged values and results"
        findings.append(Finding("not-checked", "note", headline, help='launch both runs with watch="steps"'))
    return findings


def _cause(a: Recording, b: Recording, found: Contrast, difference: Difference) -> Finding:
    unseeded = [suspect for suspect in randomness.suspects(a, b) if suspect.reason != "varying"]
    traced_elsewhere = found.op is not None and found.op.is_nondeterministic
    if unseeded and not traced_elsewhere and difference.stage not in ("update", "number of ranks"):
        finding = randomness.unseeded(
            [suspect for suspect in unseeded if suspect.reason == unseeded[0].reason]
        )
    elif "compiled graphs" in found.settings and a.info.get("watch") == b.info.get("watch"):
        finding = Finding(
            "graph-changed", "error", "the runs were compiled into different graphs, which round differently"
        )
        finding.help = (
            "a hook or a graph break makes another program: keep it in both runs, "
            "or compare them in eager mode (lesson 04)"
        )
    elif found.op and traced_elsewhere and all(name.startswith(NOT_ARITHMETIC) for name in found.settings):
        finding = nondeterministic(found.op)
    else:
        finding = unexplained(difference, 'launch both runs with watch="ops" to find the op' * (not found.op))
        for process, op in list(extra_random_ops(a, b))[:1]:
            finding.locations += process.locate(op["site"])
            finding.notes.append(
                f"only one run draws random numbers at {where(op['site'])}, which shifts every later draw"
            )
    describe_start(finding, difference)
    finding.notes += [f"{name}: {x} against {y}" for name, (x, y) in found.settings.items()]
    return finding


def unexplained(difference: Difference, advice: str) -> Finding:
    return Finding("runs-differ", "error", f"the runs differ {difference}", help=advice)


def nondeterministic(op: DifferingOp) -> Finding:
    name, backward = op.op["name"], op.op["backward"]
    headline = f"{name}{', in the backward pass,' * backward} gave other outputs for the same inputs"
    finding = Finding(
        "nondeterministic-op",
        "error",
        headline,
        [op.process.rank or 0],
        op.step,
        op.process.locate(op.op["site"]),
    )
    finding.notes += ["the line shown is the forward line that made this backward op"] * backward
    finding.help = (
        "call torch.use_deterministic_algorithms(True) in every rank; "
        "ddpkit.ops replaces the ops that then raise (lesson 05)"
    )
    return finding


def describe_start(finding: Finding, difference: Difference) -> None:
    """Say where the runs part, unless the headline does."""
    finding.step, finding.ranks = difference.step, finding.ranks or [difference.rank]
    if (
        difference.location
        and (not finding.locations or difference.op)
        and difference.location not in finding.locations
    ):
        finding.locations.append(difference.location)
    if finding.kind != "runs-differ":
        finding.notes.append(f"the runs first differ {difference}")
    if difference.size:
        finding.notes.append(f"the values differ {difference.size}")
