"""A four-step job on two ranks: launch and check beside torchrun, then 200 launches in a row."""

import importlib
import sys
import tempfile
from pathlib import Path
from statistics import median

import psutil
from _measuring import command_seconds, seconds, show, small_script, torchrun_seconds

import ddpkit
from ddpkit.launching import pool


def census() -> tuple[int, int, int]:
    me = psutil.Process()
    return (
        len(me.children(recursive=True)),
        me.num_fds(),
        len(list(Path(tempfile.gettempdir()).glob("ddpkit-*"))),
    )


with small_script() as script:
    sys.path.insert(0, str(script.parent))
    train = importlib.import_module(script.stem).train
    rounds = []
    for _ in range(5):
        pool.close_idle()
        check = command_seconds(sys.executable, "-m", "ddpkit", "check", "--nproc-per-node=2", script)
        rounds.append((torchrun_seconds(script), check, seconds(lambda: ddpkit.launch(train))))
    before = census()
    repeats = [seconds(lambda: ddpkit.launch(train, timeout=60)) for _ in range(200)]

torchrun, check, first = map(median, zip(*rounds))
repeat = median(repeats)
idle = sum(child.memory_info().rss for child in psutil.Process().children()) / 1e6
leaked = [after - earlier for after, earlier in zip(census(), before)]
show("torchrun", f"{torchrun:.2f} s")
show("first launch", f"{first:.2f} s, {first / torchrun:.2f} x torchrun", "1 x", first <= torchrun)
show("repeat launch", f"{repeat:.3f} s, {torchrun / repeat:.0f} x faster", "30 x", torchrun / repeat >= 30)
show("ddpkit check", f"{check:.2f} s, {check / torchrun:.2f} x torchrun", "1.5 x", check <= 1.5 * torchrun)
show("idle preloaded processes", f"{idle:.0f} MB", "1 GB", idle < 1000)
show("slowest of 200 launches", f"{max(repeats):.2f} s")
show("leaked processes, descriptors and folders", str(leaked), "none", not any(leaked))
