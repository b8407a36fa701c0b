"""What --resume adds to a check, for a job that saves after each of its four epochs."""

import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from _measuring import TORCHRUN, command_seconds, show

ROUNDS = 3
MOST_ADDED = 1.5  # times a plain check
JOB = """
import os, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(0)
data = torch.randn(800 * dist.get_world_size(), 64)
sampler = DistributedSampler(data)
net = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Linear(512, 64))
optimizer = torch.optim.Adam(net.parameters())
first_epoch = 0
if os.path.exists("last.pt"):
    weights, state, first_epoch = torch.load("last.pt")
    net.load_state_dict(weights)
    optimizer.load_state_dict(state)
model = torch.nn.parallel.DistributedDataParallel(net)
for epoch in range(first_epoch, 4):
    sampler.set_epoch(epoch)
    for batch in DataLoader(data, 16, sampler=sampler):
        optimizer.zero_grad()
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
    if dist.get_rank() == 0:
        torch.save([net.state_dict(), optimizer.state_dict(), epoch + 1], "last.pt")
dist.destroy_process_group()
"""
WAYS = {
    "a script on 2 ranks": ["--nproc-per-node=2", "train.py"],
    "a script on 3 ranks": ["--nproc-per-node=3", "train.py"],
    "torchrun with 2 ranks": ["--", *TORCHRUN, "--nproc-per-node=2", "train.py"],
}


def check_seconds(*words: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("train.py").write_text(JOB)
        taken = command_seconds(sys.executable, "-m", "ddpkit", "check", "--json=report.json", *words)
        if "--resume" in words:
            assert "after a restart" in Path("report.json").read_text(), "resuming was not checked"
        os.chdir("/")
    return taken


if __name__ == "__main__":
    for way, words in WAYS.items():
        rounds = [(check_seconds(*words), check_seconds("--resume", *words)) for _ in range(ROUNDS)]
        plain, resuming = map(median, zip(*rounds))
        added = (resuming - plain) / plain
        figure = f"{plain:.1f} s, then {added:+.2f} x"
        show(f"--resume, for {way}", figure, f"+{MOST_ADDED} x", added <= MOST_ADDED)
