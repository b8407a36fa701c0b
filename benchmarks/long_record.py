"""The disk that `ddpkit.record` needs for a long job, and the time to diagnose it.

    python benchmarks/long_record.py [STEPS]

No model is trained. The real journal and schedule are fed the events of a DDP job with 300 tensors.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

from _measuring import seconds, show

import ddpkit
from ddpkit.probes import schedule
from ddpkit.probes.journal import Journal
from ddpkit.probes.settings import settings
from ddpkit.records.calls import Frame


def line(number: int, source: str) -> tuple[Frame, ...]:
    return (Frame("train.py", number, source, "main"),)


class GeneratedRank:
    """Writes what the probes of one rank would. Use it as a context manager, one rank at a time."""

    def __init__(self, folder: Path, rank: int, tensors: int = 300, buckets: int = 13) -> None:
        self.folder, self.rank, self.tensors, self.buckets = folder, rank, tensors, buckets
        self.journal = Journal()
        self._calls: dict[str, bytes] = {}
        self._settings = mock.patch.multiple(settings, folder=str(folder), thin=True)
        self._schedule = mock.patch.object(schedule, "steps_taken", 0)

    def __enter__(self) -> "GeneratedRank":
        self._settings.start()
        self._schedule.start()
        self.folder.mkdir(exist_ok=True)
        journal = self.journal
        journal.begin(f"rank-{self.rank}", role="rank", slot=self.rank, world_size=2, info={"watch": "steps"})
        journal.write("group", name="1/0", members=[0, 1], backend="gloo")
        self.model = journal.define_once("model", group="1/0", elements=self.buckets * 100)
        parameters = [{"name": f"w{n}", "shape": [100], "model": self.model} for n in range(self.tensors)]
        self.optimizer = journal.define_once("optimizer", type="AdamW", parameters=parameters)
        return self

    def __exit__(self, *error: object) -> None:
        self.journal.begin()  # closes its files
        self._schedule.stop()
        self._settings.stop()

    def call(self, op: str, source: str = "", **more: object) -> int:
        key = op + source
        if key not in self._calls:
            site = line(20 + len(self._calls), source or op)
            self._calls[key] = b"%d\n" % self.journal.define_once(
                "call", op=op, group="1/0", site=site, **more
            )
        return self.journal.issue(self._calls[key])

    def passes(self) -> None:
        self.journal.write("forward", model=self.model, sync=True, grad=True, site=line(10, "model(x)"))
        self.journal.write("backward", site=line(11, "loss.backward()"))
        bucket = {"sizes": [100], "origin": "gradients", "blocking": False}
        places = [self.call("all_reduce", "loss.backward()", **bucket) for _ in range(self.buckets)]
        self.journal.write("wait", calls=places)

    def step(self, weights: int, grads: int = 0) -> None:
        """The weights go from the fingerprint `weights` to the next number."""
        known = {"grads": "", "after": "", "settings": []}
        if schedule.wants_weights():
            numbers = {"before": weights, "grads": grads, "after": weights + 1}
            known |= {name: f"{number:016x}" * self.tensors for name, number in numbers.items()}
        schedule.steps_taken += 1
        self.journal.write("step", optimizer=self.optimizer, site=line(12, "optimizer.step()"), **known)
        self.journal.follow_schedule()

    def train(self, steps: range) -> None:
        for step in steps:
            self.passes()
            self.step(step)


def megabytes_in(folder: Path) -> float:
    return sum(entry.stat().st_size for entry in os.scandir(folder)) / 1e6


def main(steps: int = 1_000_000) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with GeneratedRank(folder, 0) as rank:
            rank.train(range(steps))
            size = megabytes_in(folder)
            for path in list(folder.iterdir()):  # rank 1 has done the same
                shutil.copy(path, path.with_name(path.name.replace("rank-0", "rank-1")))
            rank.call("barrier")
        other = folder / "rank-1.jsonl"
        other.write_text(other.read_text().replace('"slot":0', '"slot":1'))
        show(f"disk for {steps:,} steps, for each rank", f"{size:.0f} MB", "200 MB", size <= 200)
        findings = []
        took = seconds(lambda: findings.extend(ddpkit.load(folder).findings))
        show("diagnosing two such ranks", f"{took:.1f} s", "10 s", took <= 10)
        print(*(note for finding in findings for note in finding.notes), sep="\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
