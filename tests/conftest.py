import os
import tempfile
import textwrap

import cloudpickle
import pytest
import support
import torch

from ddpkit import cli


def pytest_configure(config):
    """Start with an empty compiler cache: Inductor reuses code made for another CPU, and it segfaults."""
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the variable
        cache = tempfile.TemporaryDirectory(prefix="compiler-cache-", ignore_cleanup_errors=True)
        config.add_cleanup(cache.cleanup)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache.name


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        needed = mark.args[0] if mark.args else 1
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} GPU(s), found {torch.cuda.device_count()}")


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Write a script into a new working folder, and return its name."""
    monkeypatch.chdir(tmp_path)

    def write(source, name="train.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source))
        return name

    return write


@pytest.fixture(autouse=True, scope="module")
def functions_travel_as_from_a_cell(request):
    """Ranks get a test module's functions by value, so they need not import it."""
    for module in (request.module, support):
        cloudpickle.register_pickle_by_value(module)


@pytest.fixture
def main(capsys, monkeypatch):
    monkeypatch.setattr(cli.signal, "signal", lambda *args: None)

    def call(*args):
        status = cli.main(list(args))
        return status, "".join(capsys.readouterr())

    return call
