"""`ddpkit diagnose` on generated records of an NCCL job in which one rank takes a wrong turn at the end."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _measuring import show

CALLS = 1000


def write_rank(folder: Path, rank: int, world_size: int, transfers: bool) -> None:
    """Nine in ten calls go to all ranks, and the tenth to the eight of one machine.

    With `transfers`, four in ten are sends and receives instead, up and down a pipeline through all ranks.
    """
    step, wrong_turn = [4, *[3] * 9], 5
    if transfers:
        from_left, to_left = ([6], [7]) if rank > 0 else ([], [])
        to_right, from_right = ([8], [9]) if rank < world_size - 1 else ([], [])
        step = [*from_left, *to_right, *from_right, *to_left, 4, *[3] * 5]
        wrong_turn = 9  # a cycle, which only a replay of the queues can find
    machine = [other for other in range(world_size) if other // 8 == rank // 8]
    call = {"e": "call", "op": "all_reduce", "dtype": "float32", "sizes": [1024], "reduce": "SUM", "site": 1}
    events = [
        {
            "e": "start",
            "format": 1,
            "pid": rank,
            "time": 0.0,
            "role": "rank",
            "slot": rank,
            "world_size": world_size,
        },
        {"e": "group", "name": "1/0", "members": list(range(world_size)), "backend": "nccl"},
        {"e": "group", "name": f"1/{1 + rank // 8}", "members": machine, "backend": "nccl"},
        {"e": "site", "id": 1, "frames": [["train.py", 30, "dist.all_reduce(total)", "main"]]},
        {"e": "site", "id": 2, "frames": [["train.py", 41, "dist.barrier()", "main"]]},
        {**call, "id": 3, "group": "1/0"},
        {**call, "id": 4, "group": f"1/{1 + rank // 8}"},
        {"e": "call", "id": 5, "op": "barrier", "group": "1/0", "site": 2},
        {**call, "id": 6, "group": "1/0", "op": "recv", "peer": rank - 1},
        {**call, "id": 7, "group": "1/0", "op": "send", "peer": rank - 1},
        {**call, "id": 8, "group": "1/0", "op": "send", "peer": rank + 1},
        {**call, "id": 9, "group": "1/0", "op": "recv", "peer": rank + 1},
        *step * (CALLS // 10),
        wrong_turn if rank == 77 else 3,
    ]
    text = "".join(json.dumps(event, separators=(",", ":")) + "\n" for event in events)
    (folder / f"rank-{rank}.jsonl").write_text(text)


def diagnose(world_size: int, transfers: bool = False) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(world_size):
            write_rank(Path(folder), rank, world_size, transfers)
        began = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "ddpkit", "diagnose", folder], capture_output=True, text=True
        )
        assert f"rank 77 waits in {'recv' if transfers else 'barrier'}" in done.stdout, done
        return time.perf_counter() - began, done.stdout


(few, _), (many, text) = diagnose(100), diagnose(1024)
memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3
lines = len(text.splitlines())
show(
    "1,024 ranks with 1,000 collectives each",
    f"{many:.1f} s, {memory:.0f} MB",
    "10 s, 1 GB",
    many < 10 and memory < 1000,
)
show("against 100 ranks", f"{many / few:.1f} x", "linear", many / few < 12.5)
pipeline, _ = diagnose(1024, transfers=True)
show("with sends and receives", f"{pipeline:.1f} s, {pipeline / many:.1f} x", "3 s", pipeline < 3)
show("the finding", f"{lines} lines", "one screen", lines <= 24)
