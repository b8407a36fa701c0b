"""Run every lesson under papermill, and hold its outputs to what its prose says."""

import json
import re

import nbformat
import pytest

from ddpkit.course.checks import CHECKS
from ddpkit.course.executing import chosen_lessons, execute
from ddpkit.course.questions import all_questions
from ddpkit.course.refresh import absolute_paths
from ddpkit.notebook.files import lessons

# Patterns that a lesson's outputs must show, in this order.
CLAIMS = {
    "00": [
        r"the notebook's visitors: \[\]",
        r"accuracy on held-back images: 9\d",
        "the replicas are equal: True",
        "ok: no fault found in 2 runs",
        r"error\[rank-failed\]: rank 1 raised ZeroDivisionError",
        "A and B differ",
    ],
    "01": [
        r"run 1: rank 0 draws (0\.\d+)\nrun 2: rank 0 draws (?!\1)0\.\d+",
        r"error\[unseeded-rng\].*\(confirmed\)",
        r"note\[flags-not-inherited\]",
        r"the child has seed 123 and draws (0\.\d+)\nthe parent has seed 123 and draws \1",
        "bit-identical",
        r"seed: dropout mask the same on all ranks.*seed \+ rank: dropout mask differs by rank",
        "A and B differ",
    ],
    "02": [
        "rank 0 waits in broadcast while rank 1 waits in barrier",
        "the broadcast returned",
        r"\[('stopped after epoch \d+'), \1\]",
        r"error\[collective-mismatch\].*averaging gradients",
        r"\['2 steps', '3 steps'\]",
        r"error\[collective-mismatch\].*wrapper's forward",
        r"accuracy \d+%",
        "the ranks wait for each other",
        "A failed and B finished",
        "help: every rank must call broadcast",
        "a short timeout: Timed out",
        "monitored_barrier: .*Rank 1",
    ],
    "03": [
        r"error\[replica-drift\].*around the DDP wrapper",
        "through .module: 0 gradient all-reduces",
        "through the wrapper: 100 gradient all-reduces",
        r"by digit +[1-5]\d\.\d% +9\d\.\d%",
        "the replicas are equal at every step: True",
        r"error\[replica-drift\].*learning rate",
        r"with_scheduler: .*finished\n(?!error)",
    ],
    "04": [
        r"^0 of [\d,]+ gradient elements differ",
        r"^[1-9][\d,]* of [\d,]+ gradient elements differ.*\nthe random streams are the same: True",
        r"error\[graph-changed\]",
        "bit-identical",
        r"^[2-9] graphs\n0 of",
        r"^1 graph\n0 of",
        "the random streams are the same: False",
        "after a compiled call, the hook has fired 0 times",
        "after an eager call, the hook has fired 1 time",
        r"graphs; the first break: .*item",
    ],
    "05": [
        r"deterministic=False: (?!1 )\d+ distinct.*deterministic=True: 1 distinct",
        "the first loss is the same in all runs: True",
        r"the losses first differ at step: \d+",
        r"error\[nondeterministic-op\]: index_put.*\(confirmed\)",
        "bit-identical",
        "SIMULATED",
        r"with only cudnn.deterministic:\n(  predicted: .*\n)*  predicted: .*bilinear",
        r"with only use_deterministic_algorithms:\n  predicted: .*bicubic.*\n(?!  predicted)",
    ],
    "06": [
        "No sampler: 72 repeated, 0 missed",
        r"error\[data-overlap\]",
        "all ranks got the same batches: True",
        "the sampler agrees: True",
        r"error\[stale-shuffle\]",
        r"A seed for each rank: [1-9]\d* repeated, [1-9]\d* missed",
        r"other ranks train on [1-9]",
        r"Done right: 0 repeated, 0 missed>\n(?!error)",
        r"two runs are identical: \[True, True, True\]",
    ],
    "07": ["`a.py` does not finish", *(f"`{name}.py` finishes, but" for name in "bcd")],
}
CAPSTONE_FAULTS = ["collective-mismatch", "replica-drift", "stale-shuffle", "hash-order"]

committed = pytest.mark.parametrize("lesson", lessons(), ids=lambda path: path.stem)


def tagged(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]


def text_of(cells, kind="text/plain"):
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    return "".join((o.get("text") or o.get("data", {}).get(kind, "")).rstrip("\n") + "\n" for o in outputs)


def assert_it_teaches(notebook, claims):
    rest = text_of(notebook.cells)
    for claim in claims:
        found = re.search(claim, rest, re.MULTILINE)
        assert found, f"no output shows {claim!r} in:\n{rest}"
        rest = rest[found.end() :]
    starters = [text_of([cell]) for cell in tagged(notebook, "exercise")]
    solutions = [text_of([cell]) for cell in tagged(notebook, "solution") if "grade(" in cell.source]
    assert len(starters) == len(solutions) >= 2
    for starter, solution in zip(starters, solutions):
        assert starter.startswith("not yet: ") and "raised" not in starter, starter
        assert solution.startswith("passed: "), solution
    assert not absolute_paths(notebook)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [output.text for output in outputs if output.get("name") == "stderr"]


@pytest.mark.parametrize(
    ("number", "world_size"), [*((number, 2) for number in CLAIMS), ("00", 3), ("01", 3)]
)
def test_a_lesson_runs(number, world_size):
    notebook = execute(*chosen_lessons([number]), {"world_size": world_size, "device": "cpu"})
    assert f"{world_size} ranks" in text_of(notebook.cells) or number == "07"
    assert_it_teaches(notebook, CLAIMS[number])
    if number == "07":
        for cell, kind in zip(tagged(notebook, "exercise"), CAPSTONE_FAULTS, strict=True):
            assert f"error[{kind}]" in text_of([cell], "text/html")


def test_the_hooks_lesson_says_what_it_skips_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    notebook = execute(*chosen_lessons(["04"]), {"device": "cpu"})
    assert_it_teaches(notebook, ["No C\\+\\+ compiler was found", *CLAIMS["04"][3:]])


@pytest.mark.gpu
@committed
def test_a_lesson_runs_on_a_gpu(lesson):
    assert_it_teaches(execute(lesson, {"device": "cuda"}), claims=[])


@committed
def test_the_committed_outputs_are_clean_and_bear_out_the_prose(lesson):
    notebook = nbformat.read(lesson, 4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)), "run python -m ddpkit.course.refresh"
    assert_it_teaches(notebook, CLAIMS[lesson.name[:2]])
    assert set(notebook.metadata) == {"kernelspec", "language_info"}
    assert all(set(cell.metadata) <= {"tags", "jupyter"} for cell in notebook.cells)
    assert "jupyter.widget" not in json.dumps(notebook)
    assert lesson.stat().st_size < 300_000


@committed
def test_a_lesson_has_the_shape_of_the_course(lesson):
    notebook = nbformat.read(lesson, 4)
    source = "\n".join(cell.source for cell in notebook.cells)
    assert re.search(r"In \d+ minutes you will", notebook.cells[0].source)
    assert tagged(notebook, "parameters") == [notebook.cells[1]]
    assert "check_parameters(globals()" in notebook.cells[2].source
    assert all(part in source for part in ("predict(", "ddpkit.explore(", "## Key points", "## Solutions"))
    assert all((lesson.parent / link).exists() for link in re.findall(r"\]\((\w+\.ipynb)\)", source))
    if "%%writefile" in source:
        assert "work_in_scratch_folder()" in notebook.cells[2].source


def test_the_course_uses_every_question_and_check():
    assert [lesson.name[:2] for lesson in lessons()] == list(CLAIMS)
    source = "\n".join(cell.source for lesson in lessons() for cell in nbformat.read(lesson, 4).cells)
    assert sorted(re.findall(r'predict\("(.+?)"', source)) == sorted(all_questions())
    assert set(re.findall(r'grade\("(.+?)"', source)) == set(CHECKS)
