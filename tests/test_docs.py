"""The manual's examples run, its links lead somewhere, and it covers what the code has."""

import re
import shlex
from pathlib import Path

import pytest

import ddpkit
from ddpkit import cli
from ddpkit.records.events import EVENT_TYPES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for language, text in found if language in languages]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, ["python"])], ids=lambda page: page.name
)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, source in enumerate(blocks(page, ["python"])):
        (example := tmp_path / f"example_{number}.py").write_text(source)
        exec(compile(source, str(example), "exec"), namespace)


def test_the_commands_are_ones_that_the_program_takes():
    lines = [
        line for page in PAGES for text in blocks(page, ["", "sh", "bash"]) for line in text.splitlines()
    ]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("ddpkit ")]
    assert len(commands) >= 5
    for words in commands:
        assert cli.build_parser().parse_args(words[1:]).command


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_public_name_and_event_is_documented():
    reference = "".join(
        (ROOT / "docs" / name).read_text() for name in ("reference.md", "explore.md", "ops.md")
    )
    assert [name for name in ddpkit.__all__ if not re.search(rf"[`.]{name}\b", reference)] == []
    assert [kind for kind in EVENT_TYPES if f"`{kind}`" not in (ROOT / "docs/format.md").read_text()] == []
