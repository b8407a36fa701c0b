"""Jobs that real torchrun agents start, recorded and then diagnosed from their folders."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from support import command, eventually, only_error

import ddpkit

SCRIPT = """
import os, resource, signal, sys, torch, torch.distributed as dist
fault, restarts = sys.argv[1], os.environ["TORCHELASTIC_RESTART_COUNT"]
meet = f"file://{os.getcwd()}/meet-{restarts}" if fault == "restart" else None  # torchrun keeps old keys
dist.init_process_group("gloo", meet, rank=int(os.environ["RANK"]), world_size=2)
rank = dist.get_rank()
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(4):
    if step == 2 and rank == 1:
        if fault == "hang":
            dist.barrier()
        if fault == "restart" and restarts == "0":
            raise RuntimeError("first attempt")
        if fault == "full":
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
    model(torch.randn(3, 2)).sum().backward()
    optimizer.step()
print("trained")
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def record(fault, *options):
    agent = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", *options]
    return subprocess.run(
        [*agent, "-m", "ddpkit.record", "--out", "out", "train.py", fault], capture_output=True, text=True
    )


def test_restarts_and_later_jobs_are_kept_apart_and_a_full_disk_stops_only_the_record(script):
    script(SCRIPT)
    assert record("restart", "--max-restarts=1").returncode == 0
    restarted = ddpkit.load("out")
    [note] = restarted.findings
    assert "1 earlier job" in note.headline
    first, second = sorted(Path("out").iterdir(), key=lambda folder: folder.name not in note.help)
    assert "first attempt" in only_error(ddpkit.load(first), "rank-failed").headline
    assert command("diagnose", second).returncode == 0

    full = record("full")
    assert (full.returncode, full.stdout.count("trained")) == (0, 2)
    assert "recording stopped, the job goes on" in full.stderr
    diagnosed = command("diagnose", "out")
    assert diagnosed.returncode == 3
    assert "rank 1 has no end" in diagnosed.stdout
    assert "2 earlier jobs" in diagnosed.stdout
    compared = ddpkit.compare(second, "out")
    assert not compared.identical  # a record that is not whole never passes
    assert "the runs agree as far as they can be compared" in repr(compared)


def test_a_record_of_ranks_that_did_nothing_says_why_it_has_no_verdict(script):
    script("print('usage: train.py --epochs N')")
    assert record("none").returncode == 0
    diagnosed = command("diagnose", "out")
    assert (diagnosed.returncode, "without starting a rank" in diagnosed.stdout) == (3, True)


def ip(*words):
    return subprocess.run(["ip", *words], capture_output=True, text=True, check=True)


@pytest.fixture
def machines():
    """Two network namespaces, joined by a cable."""
    names = [f"ddpkit-{os.getpid()}-{number}" for number in range(2)]
    try:
        try:
            for name in names:
                ip("netns", "add", name)
            ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces: {getattr(error, 'stderr', error)}")
        for number, name in enumerate(names):
            ip("-n", name, "address", "add", f"10.77.0.{number + 1}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            with suppress(OSError, subprocess.CalledProcessError):
                ip("netns", "delete", name)


@contextmanager
def agents(machines, fault):
    started = []
    try:
        for number, name in enumerate(machines):
            place = ["--nnodes=2", f"--node-rank={number}", "--master-addr=10.77.0.1", "--master-port=29500"]
            recorded = ["-m", "ddpkit.record", "--out", f"machine-{number}", "train.py", fault]
            environment = {**os.environ, "GLOO_SOCKET_IFNAME": "wire"}
            started.append(
                subprocess.Popen(["ip", "netns", "exec", name, *TORCHRUN, *place, *recorded], env=environment)
            )
        yield
    finally:
        family = [
            p
            for agent in started
            for p in (psutil.Process(agent.pid), *psutil.Process(agent.pid).children(True))
        ]
        for signal_them in (psutil.Process.suspend, psutil.Process.kill):  # all at once, as a scheduler would
            for process in family:
                signal_them(process)
        for agent in started:
            agent.wait()


def gather():
    for folder in Path().glob("machine-*"):
        shutil.copytree(folder, "together" / folder, dirs_exist_ok=True)
    with suppress(ValueError):
        return ddpkit.load("together").findings
    return []


def test_two_machines(script, machines):
    script(SCRIPT)
    with agents(machines, "hang"):
        eventually(lambda: any(finding.severity == "error" for finding in gather()), patience=300)
        [while_hanging] = gather()
    assert (
        while_hanging.headline == "rank 0 is averaging gradients in backward() while rank 1 waits in barrier"
    )

    [journal] = Path("machine-1").rglob("rank-1.jsonl")  # set its clock back by years
    journal.write_text(re.sub(r'"time":[\d.]+', '"time":1000.0', journal.read_text()))
    assert gather() == [while_hanging]
    assert command("diagnose", "--json", "out.json", "together").returncode == 1
    assert json.loads(Path("out.json").read_text())["findings"][0]["step"] == 3

    alone = command("diagnose", "machine-0")
    assert (alone.returncode, "the record of rank 1 is missing" in alone.stdout) == (3, True)
