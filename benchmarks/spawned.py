"""A script that seeds before mp.spawn: its whole check, with the confirming reruns, beside one plain run."""

import subprocess
import sys
from pathlib import Path
from statistics import median

from _measuring import seconds, show

SCRIPT = Path(__file__).parents[1] / "tests/cases/seed-in-parent-before-spawn/bug.py"


def plain_run() -> None:
    subprocess.run([sys.executable, SCRIPT], capture_output=True)  # plain Gloo jobs may abort as they exit


def check() -> None:
    done = subprocess.run([sys.executable, "-m", "ddpkit", "check", SCRIPT], capture_output=True, text=True)
    assert "error[unseeded-rng]" in done.stdout and "(confirmed)" in done.stdout, done.stdout + done.stderr


rounds = [(seconds(plain_run), seconds(check)) for _ in range(3)]
plain, checked = map(median, zip(*rounds))
show("a plain run of a script that spawns two ranks", f"{plain:.2f} s")
show("its whole check", f"{checked:.2f} s, {checked / plain:.2f} x plain", "2.5 x", checked <= 2.5 * plain)
