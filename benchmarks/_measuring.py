"""What the benchmarks share. Each figure is measured beside its peer, in one run."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
RETRIES = 4  # plain Gloo jobs now and then abort as they exit
SMALL_JOB = """
import torch, torch.distributed as dist

def train(rank, world_size):
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
    return model.module.bias.tolist()

if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()
"""


@contextmanager
def small_script() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "small_job.py")
        script.write_text(SMALL_JOB)
        yield script


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def command_seconds(*command: object) -> float:
    return seconds(lambda: subprocess.run(list(map(str, command)), check=True, capture_output=True))


def torchrun_seconds(script: Path) -> float:
    for _ in range(RETRIES):
        with suppress(subprocess.CalledProcessError):
            return command_seconds(*TORCHRUN, "--nproc-per-node=2", script)
    return command_seconds(*TORCHRUN, "--nproc-per-node=2", script)


def show(what: str, figure: str, target: str = "", met: bool = True) -> None:
    verdict = f"target {target}: {'met' if met else 'MISSED'}" if target else ""
    print(f"{what:58} {figure:32} {verdict}", flush=True)
