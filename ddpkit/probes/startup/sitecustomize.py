"""Python imports this as it starts, because a watched job has this folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")  # the machine's own, if any
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
    if "DDPKIT_WATCH" not in os.environ:
        return
    try:
        from ddpkit.probes.watching import begin_in_descendant
    except ImportError:  # a Python from some other environment
        return
    begin_in_descendant()


_start()
