import pytest
import torch


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        needed = mark.args[0] if mark.args else 1
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} GPU(s), found {torch.cuda.device_count()}")
