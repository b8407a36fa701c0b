"""The real libraries. Lightning starts its own ranks; the others start as under torchrun."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from support import only_error, sources

import ddpkit

WORLD_SIZES = {"lightning": None, "accelerate": 2, "fsdp2": 2}


@pytest.fixture(params=WORLD_SIZES)
def check(request, tmp_path, monkeypatch):
    if request.param != "fsdp2" and not find_spec(request.param):  # importing it would take seconds
        pytest.skip(f"{request.param} is not installed")
    monkeypatch.chdir(tmp_path)
    script = Path(__file__).parent / "frameworks" / f"with_{request.param}.py"

    def check(fault):
        # A remedy takes five runs, and the ranks that Lightning starts are new interpreters.
        world_size = 2 if fault == "unseeded" else WORLD_SIZES[request.param]
        return ddpkit.check(script, args=[fault], world_size=world_size)

    return check


def test_a_healthy_script(check):
    report = check("none")
    assert report.ok, report
    assert report.runs[0].world_size == 2
    assert report.coverage["steps"] >= 4
    assert report.coverage["epochs"] >= 1
    assert "probe failed" not in str(report)


@pytest.mark.parametrize(("fault", "kind"), [("hang", "collective-mismatch"), ("unseeded", "unseeded-rng")])
def test_an_injected_fault_is_found_on_the_users_line(check, fault, kind):
    finding = only_error(check(fault), kind)
    assert f"# {fault}" in sources(finding)
    assert all(Path(at.file).name.startswith("with_") for at in finding.locations)
