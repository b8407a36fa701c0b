"""The check of lesson 07: the script must be healthy, and must still be a DDP job that learns."""

import re
from typing import Any

from ...api.run import recording_of
from ...records.events import Batch
from ...records.finding import errors_in
from .judging import Grade, NotYet, Row, check

LEAST_EPOCHS, LEAST_ACCURACY = 2, 0.8


def script(attempt: Any, options: dict[str, Any]) -> Grade:
    report = check(attempt, options)
    run = report.runs[0]
    if not report.ok:
        # The headline would give the answer away, so it stays folded.
        state = "finishes, but something is wrong" if run.outcome == "finished" else "does not finish"
        raise NotYet(f"`{attempt}` {state}", findings=errors_in(report.findings) or report.findings)
    printed = re.findall(r"accuracy (\d\.\d+)", run.output[0])
    score, epochs = float(printed[-1]) if printed else 0.0, report.coverage["epochs"]
    batches = [event.hash for event in recording_of(run).ranks[0].all(Batch)]
    rows: list[Row] = [
        ("printed accuracy", score if printed else "none", f"{LEAST_ACCURACY} or more"),
        ("epochs", epochs, f"{LEAST_EPOCHS} or more"),
        ("batches that repeat an earlier one", len(batches) - len(set(batches)), 0),
    ]
    if score < LEAST_ACCURACY or epochs < LEAST_EPOCHS or len(set(batches)) < len(batches):
        raise NotYet("no fault is left, but the script no longer trains as it was meant to", rows)
    return Grade(True, f"`{attempt}` is healthy, repeats bit for bit and learns the digits", rows)
