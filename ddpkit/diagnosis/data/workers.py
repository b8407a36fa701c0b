"""data-overlap within one rank: loader workers that repeat each other's samples or draws."""

from collections import defaultdict

from ...records.events import Event, Seed, WorkerDraw
from ...records.finding import Finding, count
from ...records.process import Process
from ...records.recording import Recording
from ..epochs import Epoch
from .samples import data_finding, repeats, sharding_advice


def repeated_samples(process: Process, epoch: Epoch) -> Finding | None:
    workers = {batch.worker for batch in epoch.batches}
    if not epoch.loader.stream or len(workers) < 2:
        return None
    shares = [epoch.samples(False, [b for b in epoch.batches if b.worker == worker]) for worker in workers]
    shared, total, _ = repeats(shares, False, set())
    if not shared:
        return None
    headline = (
        "the loader's workers repeat each other: "
        f"{shared:,} of {count(total, 'sample')} come from more than one"
    )
    return data_finding(
        "data-overlap",
        headline,
        [process],
        [epoch.loader.fetch, epoch.loader.site],
        sharding_advice(epoch.loader),
    )


def repeated_draws(recording: Recording, process: Process, passes: list[Epoch]) -> Finding | None:
    """Equal states for batch after batch. A single draw may only shuffle or build the data."""
    loader = passes[0].loader
    needed = {1, 2} if loader.stream else {0, 1} if len(passes[0].batches) >= 2 * loader.workers else {0}
    holders: dict[tuple[str, str], set[int]] = defaultdict(set)
    seeds: list[Event] = []
    for worker in recording.workers_of(process):
        if (worker.start.loader, worker.start.epoch) != (loader.id, 0):
            continue
        draws = worker.all(WorkerDraw)
        seeds += [seed for seed in worker.all(Seed) if seed.site[:1] != passes[0].site[:1]]
        for draw in (draw for draw in draws if draw.fetch_number == min(needed)):
            if needed <= {other.fetch_number for other in draws if other.generator == draw.generator}:
                holders[draw.generator, draw.state].add(draw.worker)
    for (generator, _), workers in holders.items():
        if len(workers) > 1:
            finding = data_finding(
                "data-overlap",
                f"{len(workers)} of the loader's workers apply the same random draws to different samples",
                [process],
                [*(seed.site for seed in seeds[:1]), loader.fetch, loader.site],
                "give each worker its own seed: torch.utils.data.get_worker_info().seed, in a worker_init_fn",
            )
            finding.notes.append(
                f"each worker draws from its own copy of {generator}, and the copies have one state"
            )
            return finding
    return None
