"""Python imports this as it starts, because a watched job has this folder on PYTHONPATH.

It may be any Python, with no ddpkit installed, so this file needs nothing but the standard library.
"""

import importlib.machinery
import importlib.util
import json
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
        from ddpkit.launching.adopting import watch_this_interpreter
    except (ImportError, SyntaxError):  # a Python from some other environment
        if os.environ.get("DDPKIT_UNDER_COMMAND") == "launcher":
            sys.addaudithook(_stop_at_torch)
        return
    watch_this_interpreter()


def _stop_at_torch(event: str, arguments: "tuple[object, ...]") -> None:
    """Unwatched, it would train with no step limit, and tell us nothing."""
    if event == "import" and str(arguments[0]).partition(".")[0] == "torch":
        folder = json.loads(os.environ["DDPKIT_WATCH"])["folder"]
        with open(os.path.join(folder, "main.log"), "a") as log:
            log.write("\nddpkit is missing from " + sys.executable + "\n")
        os._exit(1)


_start()
