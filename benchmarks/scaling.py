"""What --scale adds to a check, for each way of starting ranks."""

import contextlib
import sys
import tempfile
from pathlib import Path
from statistics import median

from _measuring import TORCHRUN, command_seconds, show

ROUNDS = 3
MOST_ADDED = 1.5  # times a plain check
JOB = """
import os, sys, torch, torch.distributed as dist

def train(rank, world_size):
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=world_size)
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Linear(512, 64))
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters())
    passes = 4 // world_size if "accumulate" in sys.argv else 1
    torch.manual_seed(1 + rank)
    for step in range(200):
        optimizer.zero_grad()
        for _ in range(passes):
            batch = torch.randn(16, 64)
            ((model(batch) - batch).square().mean() / passes).backward()
        optimizer.step()
    dist.destroy_process_group()

if "RANK" in os.environ:
    train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
elif __name__ == "__main__":
    torch.multiprocessing.spawn(train, args=(2,), nprocs=2)
"""
LAUNCHER = ["--", *TORCHRUN, "--nproc-per-node=2", "train.py"]
WAYS = {
    "a script on 2 ranks": ["--nproc-per-node=2", "train.py"],
    "mp.spawn with 2 ranks": ["train.py"],
    "torchrun with 2 ranks": LAUNCHER,
    "torchrun, with a fixed global batch by accumulation": [*LAUNCHER, "accumulate"],
}


def seconds_of_check(*words: str) -> float:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("train.py").write_text(JOB)
        taken = command_seconds(sys.executable, "-m", "ddpkit", "check", "--json=report.json", *words)
        has_passed = "ranks and on 1" in Path("report.json").read_text()
    assert has_passed == ("--scale" in words), "scaling was not checked"
    return taken


if __name__ == "__main__":
    for way, words in WAYS.items():
        plain = median(seconds_of_check(*words) for _ in range(ROUNDS))
        added = median(seconds_of_check("--scale", *words) for _ in range(ROUNDS)) / plain - 1
        show(
            f"--scale, for {way}",
            f"{plain:.1f} s, then {added:+.2f} x",
            f"+{MOST_ADDED} x",
            added <= MOST_ADDED,
        )
