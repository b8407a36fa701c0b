"""Ranks that share a path: what orders them, on records by hand, and what is seen of real ranks."""

import fcntl
import json
import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from journals import Journal, diagnosis_of
from outcomes import of_kind, outcome_of
from support import errors, only_error, sources

import ddpkit

CALLS = {
    "barrier": {"op": "barrier"},
    "from0": {"op": "broadcast", "root": 0},
    "from1": {"op": "broadcast", "root": 1},
    "to0": {"op": "reduce", "root": 0},
    "send1": {"op": "send", "peer": 1},
    "send2": {"op": "send", "peer": 2},
    "recv0": {"op": "recv", "peer": 0},
    "recv1": {"op": "recv", "peer": 1},
}


def races_in(*stories):
    """A story lists a rank's calls and uses of the file x. `write:y` names another, and `!` is missing."""

    def job(rank):
        journal = Journal(rank, len(stories))
        for line, word in enumerate(stories[rank].split(), 10):
            action, _, path = word.rstrip("!").partition(":")
            if word in CALLS:
                journal.call(line=line, **CALLS[word])
            elif action == "lock":
                journal.write("aside", on=path)
            else:
                journal.write("access", line, action=action, path=path or "x", is_missing=word.endswith("!"))
        return journal

    return of_kind(diagnosis_of(job, len(stories)), "file-race")


@pytest.mark.fast
@pytest.mark.parametrize(
    "stories",
    [
        ("write", "write"),
        ("write barrier", "read barrier"),
        ("barrier write", "barrier read"),
        ("write from1", "from1 read"),
        ("write to0", "to0 read"),
        ("write barrier write", "barrier read"),
        ("write barrier remove", "barrier read"),
        ("publish!", "read"),
        ("write!", "see read"),
        ("publish! barrier publish", "barrier see read"),
        ("write", "append"),
        ("lock:a write", "lock:b write"),
        ("lock:a barrier write", "lock:a barrier write"),
        ("write:done! write", "see:done read"),
        ("mkdir:out!", "write:out/log"),
        ("remove:out mkdir:out", "mkdir:out"),
        ("remove:out", "write:out/log"),
        ("write:part0! list:part* read:part0", "write:part1!"),
        ("write send1", "send2 recv0", "recv1 read"),
    ],
)
def test_unordered_uses_race(stories):
    assert len(races_in(*stories)) == 1


@pytest.mark.fast
@pytest.mark.parametrize(
    "stories",
    [
        ("write barrier", "barrier read"),
        ("barrier write", "read barrier"),
        ("write from0", "from0 read"),
        ("to0 read", "write to0"),
        ("write:a", "write:b"),
        ("read", "read"),
        ("append", "append"),
        ("publish read", "publish read"),
        ("publish!", "see read"),
        ("lock:a write", "lock:a write"),
        ("write write:done!", "see:done read"),
        ("mkdir:out!", "mkdir:out write:out/log"),
        ("list:done* read", "write write:done1!"),
        ("list:part* read:part1", "publish:part1!"),
        ("miss write!", "miss"),
        ("write send1", "recv0 send2", "recv1 read"),
    ],
)
def test_ordered_or_harmless_uses_do_not(stories):
    assert races_in(*stories) == []


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def hand_over(rank, world_size, slow_rank):
    time.sleep(1.0 if rank == slow_rank else 0)
    if rank == 0:
        torch.save([1], "best.pt")
    else:
        torch.load(Path("best.pt").absolute())
    dist.barrier()


@pytest.mark.parametrize("slow_rank", [0, 1])
def test_it_is_named_with_lucky_timing_and_when_the_reader_crashed(folder, slow_rank):
    finding = only_error(outcome_of(hand_over, slow_rank), "file-race")
    assert "rank 0 writes best.pt and rank 1 reads it" in finding.headline
    assert "torch.save" in sources(finding)
    assert any("FileNotFoundError" in note for note in finding.notes) == (slow_rank == 0)


def test_a_rank_that_came_too_early_to_find_the_file_is_named(folder):
    def job(rank, world_size):
        if rank == 0:
            time.sleep(0.3)
            torch.save([1], "best.pt")
        if os.path.exists("best.pt"):
            torch.load("best.pt")

    assert "best.pt" in only_error(outcome_of(job), "file-race").headline


def test_a_launcher_does_not_end_the_writer_before_it_is_seen(script):
    name = script("""
        import time, torch, torch.distributed as dist, torch.multiprocessing as mp

        def main(rank):
            dist.init_process_group("gloo", "file://" + __file__ + ".store", rank=rank, world_size=2)
            if rank == 0:
                time.sleep(1.5)
                open("vocabulary.txt", "w").close()
            open("vocabulary.txt").close()

        if __name__ == "__main__":
            mp.spawn(main, nprocs=2)
    """)
    only_error(ddpkit.check(name, repeats=1), "file-race")


def test_a_file_that_nobody_writes_is_only_a_failure(folder):
    only_error(outcome_of(lambda rank, world_size: rank and Path("typo.json").read_text()), "rank-failed")


def test_logs_locks_markers_and_a_store_are_no_fault(folder):
    def job(rank, world_size):
        os.makedirs("out", exist_ok=True)
        with open("out/train.log", "a") as log:
            log.write("begun\n")
        with open("out/lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            Path("out/table").write_text("built")
        Path("out/begun").touch()
        if rank == 0:
            np.memmap("out/scores", mode="w+", shape=2).flush()
        dist.barrier()
        np.memmap("out/scores", mode="r+")[rank] = 1
        if rank == 0:
            Path("out/data").write_text("[]")
            Path("out/done").touch()
        while not Path("out/done").exists():
            time.sleep(0.01)
        json.loads(Path("out/data").read_text())
        dist.barrier()
        store = dist.FileStore("out/store", world_size)
        if rank == 0:
            Path("out/more").write_text("")
            store.set("more", "yes")
        store.wait(["more"])
        Path("out/more").read_text()

    assert errors(outcome_of(job)) == []


def test_live_ranks_race_within_a_cell_and_not_across_cells(folder):
    with ddpkit.Ranks(world_size=2) as ranks:
        assert errors(ranks.execute("if rank == 0: torch.save([1], 'a.pt')")) == []
        assert errors(ranks.execute("torch.load('a.pt')")) == []
        only_error(ranks.execute("torch.save([1], 'b.pt')"), "file-race")
