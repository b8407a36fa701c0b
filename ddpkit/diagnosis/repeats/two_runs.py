"""What two runs show together: their first difference, its likely cause, and what else was unlike."""

from dataclasses import dataclass
from typing import Any

from ...records.events import Batch, Graph, Model
from ...records.finding import Finding, count
from ...records.recording import Recording
from ..passes import where
from ..wholeness import cut_ranks, not_whole
from . import randomness
from .differences import Difference, first_difference
from .first_op import DifferingOp, extra_random_ops, first_differing_op
from .likeness import Likeness, difference_in_outcome, likeness
from .printed import printed_difference

# With any of these unlike, equal inputs may rightly give other outputs.
NOT_ARITHMETIC = ("argument", "compiled graphs", "script")
# Stages that belong to no one step.
OF_ANY_STEP = ("logged value", "result", "printed output", "random numbers drawn")
UNRECORDED_DEFAULT = "its default"  # older runs hold only the arguments that were passed


@dataclass
class Contrast:
    difference: Difference | None
    op: DifferingOp | None
    settings: dict[str, tuple[Any, Any]]
    likeness: Likeness

    @property
    def identical(self) -> bool:
        return self.difference is None and not self.likeness.doubt


def difference_in(a: Recording, b: Recording) -> Difference | None:
    """The first difference in training, else in what was printed or, with nothing else to show, drawn."""
    trains = any(process.steps for process in a.ranks.values())
    found = first_difference(a, b) or printed_difference(a, b, decimals_only=trains)
    if found or any(p.steps or p.all(Model) or p.all(Batch) for p in a.ranks.values()):
        return found
    for suspect in randomness.suspects(a, b):
        # Libraries draw from Python's generator for names and ids.
        if suspect.generator not in ("random", "random.Random") and suspect.process.rank is not None:
            return Difference(None, suspect.process.rank, "random numbers drawn")
    return None


def contrast(a: Recording, b: Recording) -> Contrast:
    difference, op = difference_in(a, b), None
    if difference is None or difference.step is None or difference.stage == "number of steps":
        difference = difference_in_outcome(a, b) or difference
    if difference and difference.stage not in ("number of ranks", "outcome"):
        most = max(process.steps for process in a.ranks.values())
        if difference.stage in OF_ANY_STEP:
            op = _earliest(a, b, most)
        else:
            op = first_differing_op(a, b, max((difference.step or 0) - 1, 0))
    if difference and op:
        difference.op, difference.module, difference.backward = (
            op.op.name,
            op.op.module,
            op.op.backward,
        )
        difference.location = next(iter(op.process.locate(op.op.site)), difference.location)
    return Contrast(difference, op, _unlike_settings(a, b), likeness(a, b))


def _unlike_settings(a: Recording, b: Recording) -> dict[str, tuple[Any, Any]]:
    ours, theirs = settings_of(a), settings_of(b)
    unlike = {}
    for name in ours | theirs:
        absent = UNRECORDED_DEFAULT if name.startswith("argument ") else None
        if ours.get(name) != theirs.get(name):
            unlike[name] = ours.get(name, absent), theirs.get(name, absent)
    return unlike


def _earliest(a: Recording, b: Recording, last_step: int) -> DifferingOp | None:
    """A logged value or a result may come from any step."""
    found = [op for op in (first_differing_op(a, b, step) for step in {0, last_step}) if op]
    return min(found, key=lambda op: (not op.is_source, op.step), default=None)


def graphs_of(recording: Recording) -> list[dict[str, Any]]:
    return next(iter(recording.ranks.values())).all(Graph) if recording.ranks else []


def settings_of(recording: Recording) -> dict[str, Any]:
    environment = recording.environment
    variables = {
        name: value for name, value in environment.pop("variables", {}).items() if "_NUM_THREADS" not in name
    }
    graphs = graphs_of(recording)
    digest = sum(int(graph.hash, 16) for graph in graphs) % 16**4
    return {
        "world size": recording.world_size,
        "placement": recording.info.placement,
        "script": recording.info.sha256[:12],
        "arguments": " ".join(recording.info.args),
        **{f"argument {name}": value for name, value in recording.info.arguments.items()},
        **(next(iter(recording.ranks.values())).flags if recording.ranks else {}),
        **environment,
        **variables,
        "compiled graphs": f"{len(graphs)} with {count(sum(g.ops for g in graphs), 'op')} ({digest:04x})"
        if graphs
        else "none",
    }


def findings_for(a: Recording, b: Recording, found: Contrast) -> list[Finding]:
    if found.difference:
        return [_cause(a, b, found, found.difference), *gaps(a, b)]
    if doubt := found.likeness.doubt:
        return [Finding("not-checked", "note", f"the runs cannot be called identical: {doubt}"), *gaps(a, b)]
    return gaps(a, b)


def gaps(a: Recording, b: Recording) -> list[Finding]:
    """What comparing these two runs cannot show."""
    findings = [not_whole(cut)] if (cut := cut_ranks(b)) and not cut_ranks(a) else []
    seeds = [run.info.hash_seeds for run in (a, b)]
    pinned = [run.environment.get("variables", {}).get("PYTHONHASHSEED", "random") for run in (a, b)]
    if (seeds[0] and seeds[0] == seeds[1]) or pinned[0] == pinned[1] != "random":
        findings.append(
            Finding("not-checked", "note", "hash order was not checked: the runs shared their hash seeds")
        )
    if {a.info.watch, b.info.watch} & {"off", "collectives"}:
        headline = "weights, batches and gradients were not compared, only logged values and results"
        findings.append(Finding("not-checked", "note", headline, help='launch both runs with watch="steps"'))
    return findings


def _cause(a: Recording, b: Recording, found: Contrast, difference: Difference) -> Finding:
    unseeded = [suspect for suspect in randomness.suspects(a, b) if suspect.reason != "varying"]
    traced_elsewhere = found.op is not None and found.op.is_nondeterministic
    if difference.stage == "outcome":
        finding = unexplained(difference, "the findings of the run that failed say why")
    elif unseeded and not traced_elsewhere and difference.stage not in ("update", "number of ranks"):
        finding = randomness.unseeded(
            [suspect for suspect in unseeded if suspect.reason == unseeded[0].reason]
        )
    elif "compiled graphs" in found.settings and a.info.watch == b.info.watch:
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
            finding.locations += process.locate(op.site)
            finding.notes.append(
                f"only one run draws random numbers at {where(op.site)}, which shifts every later draw"
            )
    if finding.kind == "runs-differ" and difference.stage == "printed output":
        finding.severity = "note"  # as likely a time or an id as anything that matters
    describe_start(finding, difference)
    finding.notes += [f"{name}: {x} against {y}" for name, (x, y) in found.settings.items()]
    return finding


def unexplained(difference: Difference, advice: str) -> Finding:
    return Finding("runs-differ", "error", f"the runs differ {difference}", help=advice)


def nondeterministic(op: DifferingOp) -> Finding:
    name, backward = op.op.name, op.op.backward
    headline = f"{name}{', in the backward pass,' * backward} gave other outputs for the same inputs"
    finding = Finding(
        "nondeterministic-op",
        "error",
        headline,
        [op.process.rank or 0],
        op.step,
        op.process.locate(op.op.site),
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
