"""nondeterministic-op: an op gave other outputs for the same inputs. first_op.py finds it."""

from ...records.finding import Finding
from ...records.kinds import NONDETERMINISTIC_OP
from .first_op import DifferingOp


def describe(found: DifferingOp) -> Finding:
    subject = f"{found.op.name}, in the backward pass," if found.op.backward else found.op.name
    finding = NONDETERMINISTIC_OP.finding(
        f"{subject} gave other outputs for the same inputs",
        ranks=[found.process.rank or 0],
        step=found.step,
        locations=found.process.locate(found.op.site),
        help="call torch.use_deterministic_algorithms(True) in every rank; "
        "ddpkit.ops replaces the ops that then raise (lesson 05)",
    )
    if found.op.backward:
        finding.notes.append("the line shown is the forward line that made this backward op")
    return finding
