"""How soon a verdict comes, and what watching costs for each small all-reduce."""

import time
from statistics import median

import psutil
import torch
import torch.distributed as dist
from _measuring import show

import ddpkit
from ddpkit.records.events import Log


def mismatch(rank: int, world_size: int) -> None:
    time.sleep(0.5 * rank)
    ddpkit.log(reached=time.time())
    dist.barrier() if rank else dist.broadcast(torch.ones(1), 0)


def cycle(rank: int, world_size: int) -> None:
    time.sleep(0.5 * rank)
    ddpkit.log(reached=time.time())
    dist.send(torch.ones(1), 1 - rank)


def all_reduces(rank: int, world_size: int, count: int) -> tuple[float, float]:
    """CPU seconds for each call, over all the rank's threads, and the rank's memory in MB."""
    value = torch.ones(4)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    began = time.process_time()
    for _ in range(count):
        dist.all_reduce(value, dist.ReduceOp.MAX)
    return (time.process_time() - began) / count, psutil.Process().memory_info().rss / 1e6


for job, limit in ((mismatch, 1), (cycle, 3)):
    delays = []
    for _ in range(5):
        run = ddpkit.launch(job, allow_failure=True, device="cpu")
        delays.append(time.time() - run._recording.ranks[1].last(Log).values["reached"])
    show(
        f"verdict on a {job.__name__}, slowest of 5",
        f"{max(delays):.2f} s",
        f"{limit} s",
        max(delays) < limit,
    )

ways = {
    "off": {"watch": "off"},
    "watched": {},
    "DETAIL": {"watch": "off", "env": {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}},
}
costs: dict[str, list[float]] = {way: [] for way in ways}
for _ in range(9):
    for way, options in ways.items():
        results = ddpkit.launch(all_reduces, args=(2000,), device="cpu", **options).results
        costs[way].append(sum(cpu for cpu, _ in results) / 2)
plain, watched, detail = (median(costs[way]) for way in ways)
show("CPU for a small all-reduce, unwatched", f"{plain * 1e6:.0f} us")
show("watched", f"{watched / plain:.2f} x", "1.25 x", watched <= 1.25 * plain)
show("under TORCH_DISTRIBUTED_DEBUG=DETAIL", f"{detail / plain:.2f} x")

# Gloo's threads spin while they wait, which is most of the above, and noisy. A lone rank never waits.
alone = {"args": (20_000,), "world_size": 1, "device": "cpu"}
plain, watched, detail = (
    min(ddpkit.launch(all_reduces, **alone, **options).results[0][0] for _ in range(3))
    for options in ways.values()
)
show("on one rank, unwatched", f"{plain * 1e6:.0f} us")
show("added by watching", f"{(watched - plain) * 1e6:.0f} us")
show("added by DETAIL", f"{(detail - plain) * 1e6:.0f} us")

short, long = (ddpkit.launch(all_reduces, args=(count,), device="cpu") for count in (10_000, 100_000))
growth = long._recording.info.seconds / short._recording.info.seconds
memory = long.results[0][1] - short.results[0][1]
show("time, 100,000 collectives against 10,000", f"{growth:.1f} x", "linear", growth < 12.5)
show("a rank's memory, the same", f"{memory:+.1f} MB", "flat", memory < 2)
