"""Small jobs for the tests of what people see. Ranks import this file, so it stays light."""

import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpkit

HOSTILE = "<img src=x onerror=alert(1)> $\\oops{$ \x1b]0;title\x07\x1b[2J"


def train(rank, world_size, fault="none", lr=0.1, steps=12, tally=None):
    if tally and rank == 0:
        with open(tally, "a") as file:
            file.write("ran\n")
    if fault != "unseeded":
        torch.manual_seed(0)
    model = DDP(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    generator = torch.Generator().manual_seed(rank)
    for step in range(1, 1 + (10**9 if fault == "endless" else steps + rank * (fault == "uneven"))):
        x = torch.randn(16, 4, generator=generator)
        loss = ((model.module if fault == "drift" else model)(x) - x[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        if fault == "nudge" and step == 7:
            model.module[2].weight.grad *= 2
        optimizer.step()
        ddpkit.log(loss=loss)
        time.sleep(0.02 * (fault == "endless"))
    print(f"rank {rank} trained with {lr}")
    if fault == "raise" and rank == 1:
        raise ValueError("out of luck")
    if fault == "deadlock" and rank == 0:
        dist.broadcast(torch.zeros(1), src=0)
    dist.barrier()


def held_up(rank, world_size, gate):
    """Rank 0 waits in a barrier for rank 1, which waits for a file."""
    print(f"hello from {rank}: $x^2$ and <b>bold</b>")
    ddpkit.log(loss=0.25)
    while rank == 1 and not Path(gate).exists():
        time.sleep(0.02)
    dist.barrier()


def hostile(rank, world_size):
    print(HOSTILE)
    for value in (1.0, float("nan"), float("inf"), 10**400, 2.0):
        ddpkit.log(**{HOSTILE: value})
    dist.barrier()
    if rank == 0:
        raise ValueError(HOSTILE)


def ring(rank, world_size):
    right, left = (rank + 1) % world_size, (rank - 1) % world_size
    for work in [dist.isend(torch.zeros(2), right), dist.irecv(torch.zeros(2), left)]:
        work.wait()


def chatter(rank, world_size, lines):
    for start in range(0, lines, 1000):
        print("\n".join(f"line {number}" for number in range(start, start + 1000)))
    print("no newline", end="")
