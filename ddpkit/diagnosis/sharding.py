"""data-overlap and stale-shuffle, from the samples that loaders really delivered."""

import math
from collections import defaultdict
from collections.abc import Iterator

from ..records.events import Site
from ..records.finding import Finding, count, name_ranks
from ..records.process import Process
from ..records.recording import Ranks, Recording
from .epochs import Epoch, Sample, by_loader, epochs_of
from .matching import POINT_TO_POINT

LESSON = " (lesson 06)"
LONGEST_ODDS = 1e5  # a repeated order this unlikely is no accident
FEWEST_LEAKED = 3


def find(recording: Recording, ranks: Ranks) -> list[Finding]:
    epochs = {rank: epochs_of(process) for rank, process in ranks.items()}
    training = {rank: by_loader([e for e in epochs[rank] if e.trained]) for rank in ranks}
    overlaps = [
        _split(ranks, team, epochs) or next(_overlaps(ranks, team, training), None) for team in _teams(ranks)
    ]
    loaders = [(ranks[rank], passes) for rank in ranks for passes in training[rank].values()]
    checks = (
        iter(overlaps),
        (
            _worker_samples(process, passes[0]) or _worker_draws(recording, process, passes)
            for process, passes in loaders
        ),
        (_stale_shuffle(process, passes) for process, passes in loaders),
    )
    across, workers, stale = (next(filter(None, check), None) for check in checks)
    if across and workers:  # a stream that nobody shards repeats in both ways
        across.notes.append(workers.headline)
    return [finding for finding in (across or workers, stale) if finding]


def _teams(ranks: Ranks) -> list[list[int]]:
    """The sets of ranks that average gradients. Tensor and pipeline parallel ranks share data on purpose."""
    teams = set()
    for process in ranks.values():
        calls = set(process.calls)
        sharded = any(p["model"] == "sharded" for o in process.events["optimizer"] for p in o["parameters"])
        teams |= {process.group(model["group"]).members for model in process.events["model"]}
        teams |= {
            c.group.members for c in calls if c.origin == "gradients" and c.op.startswith("reduce_scatter")
        }
        if not (process.events["model"] or sharded or any(call.op in POINT_TO_POINT for call in calls)):
            teams |= {call.group.members for call in calls if call.op == "all_reduce"}
    return [[rank for rank in team if rank in ranks] for team in sorted(teams)]


def _indexed(epochs: list[Epoch]) -> bool:
    """Indices see through augmentation, but only mean the same where the data set is the same."""
    datasets = {epoch.loader["dataset"] for epoch in epochs}
    return len(datasets) == 1 and "" not in datasets and all(epoch.has_indices for epoch in epochs)


def _finding(kind: str, headline: str, processes: list[Process], sites: list[Site], advice: str) -> Finding:
    locations = [at for site in sites for process in processes for at in process.locate(site)]
    numbers = [process.rank for process in processes if process.rank is not None]
    return Finding(
        kind, "error", headline, numbers, None, list(dict.fromkeys(locations)), help=advice + LESSON
    )


def _repeats(shares: list[list[Sample]], by_index: bool, padding: set[Sample]) -> tuple[int, int, bool]:
    """How many samples are in several shares beyond chance, of how many, and whether the shares are equal."""
    owners: dict[Sample, int] = defaultdict(int)
    for share in shares:
        for sample in set(share):
            owners[sample] += 1
    shortest = min(map(len, shares))
    same = len(set(shares[0][:shortest])) > 2 and all(s[:shortest] == shares[0][:shortest] for s in shares)
    shared = sum(number > 1 and sample not in padding for sample, number in owners.items())
    # Duplicates in the data, or draws with replacement, repeat within a share as well as between shares.
    within = sum(len(share) - len(set(share)) for share in shares)
    chance = 2 * len(shares) * within + (0 if by_index else 0.02 * len(owners))
    if not same and shared < chance + len(shares):
        return 0, len(owners), False
    return sum(number > 1 for number in owners.values()), len(owners), same


def _padding(epochs: list[Epoch], by_index: bool) -> set[Sample]:
    """A sampler fills up the last ranks' last batches with samples from the first ranks' first."""
    padding: set[Sample] = set()
    first: set[Sample] = set()
    for epoch in epochs:
        if len(epoch.batches) > 1:
            padding |= first.intersection(epoch.samples(by_index, epoch.batches[-1:]))
        first.update(epoch.samples(by_index, epoch.batches[:1]))
    return padding


def _overlaps(
    ranks: Ranks, team: list[int], training: dict[int, dict[tuple[object, ...], list[Epoch]]]
) -> Iterator[Finding]:
    for loader in training[team[0]] if len(team) > 1 else ():
        readers = [rank for rank in team if loader in training[rank]]
        for number, together in enumerate(zip(*(training[rank][loader] for rank in readers)), 1):
            epochs = list(together)
            if len(epochs) < 2 or any(epoch.sliced for epoch in epochs):
                continue
            by_index, described = _indexed(epochs), epochs[0].loader
            shares = [epoch.samples(by_index) for epoch in epochs]
            shared, total, same = _repeats(shares, by_index, _padding(epochs, by_index))
            if not shared or (described["replacement"] and not same):
                continue
            who = name_ranks(readers)
            if same:
                headline = (
                    f"{who} train on the same samples in the same order, so the extra ranks add nothing"
                )
            else:
                headline = f"the shards of {who} overlap: {shared:,} of {count(total, 'sample')} reach more than one rank"
            processes = [ranks[rank] for rank in readers]
            finding = _finding(
                "data-overlap", headline, processes, [described["site"], epochs[0].site], _advice(described)
            )
            finding.notes.append(
                f"seen in epoch {number}, from the {'indices' if by_index else 'content'} of {count(total, 'sample')}"
            )
            yield finding


def _advice(loader: dict[str, object]) -> str:
    if loader["stream"]:
        return "an IterableDataset must shard itself, by rank and by worker (get_worker_info)"
    if loader["replacement"]:
        return "give the sampler a generator seeded with seed + rank"
    if "Distributed" in str(loader["sampler"]):
        return (
            "give DistributedSampler the same seed, epoch and data on every rank, and each rank's own number"
        )
    return "give the loader sampler=DistributedSampler(dataset), or cut shards that do not overlap"


def _split(ranks: Ranks, team: list[int], epochs: dict[int, list[Epoch]]) -> Finding | None:
    """A rank holds samples back from its own training, and another rank trains on them."""
    trained = {rank: [epoch for epoch in epochs[rank] if epoch.trained] for rank in team}
    everyone = [epoch for rank in team for epoch in trained[rank]]
    pools: dict[bool, dict[int, set[Sample]]] = {}
    for rank in team:
        for passes in by_loader([e for e in epochs[rank] if not e.trained and e.complete]).values():
            by_index = _indexed(passes + everyone)
            if by_index not in pools:
                pools[by_index] = {
                    r: {s for e in trained[r] for s in e.samples(by_index, e.batches)} for r in team
                }
            held_back = {sample for epoch in passes for sample in epoch.samples(by_index)}
            leaked = {other: held_back & pool for other, pool in pools[by_index].items()}
            other = max(leaked, key=lambda r: len(leaked[r]))
            if (
                leaked[rank]
                or not trained[rank]
                or len(leaked[other]) < max(FEWEST_LEAKED, len(held_back) / 10)
            ):
                continue
            loader = passes[0].loader
            return _finding(
                "data-overlap",
                f"the ranks disagree on the train and validation split: rank {other} trains on {len(leaked[other]):,} "
                f"of the {count(len(held_back), 'sample')} that rank {rank} validates on",
                [ranks[member] for member in team],
                [loader["split"], trained[rank][0].loader["site"], loader["site"]],
                "split with a generator that has the same seed on every rank: "
                "random_split(..., generator=torch.Generator().manual_seed(0))",
            )
    return None


def _worker_samples(process: Process, epoch: Epoch) -> Finding | None:
    workers = {batch["worker"] for batch in epoch.batches}
    if not epoch.loader["stream"] or len(workers) < 2:
        return None
    shares = [epoch.samples(False, [b for b in epoch.batches if b["worker"] == worker]) for worker in workers]
    shared, total, _ = _repeats(shares, False, set())
    if not shared:
        return None
    headline = f"the loader's workers repeat each other: {shared:,} of {count(total, 'sample')} come from more than one"
    return _finding(
        "data-overlap",
        headline,
        [process],
        [epoch.loader["fetch"], epoch.loader["site"]],
        _advice(epoch.loader),
    )


def _worker_draws(recording: Recording, process: Process, passes: list[Epoch]) -> Finding | None:
    """Workers that draw from equal states for batch after batch. One draw may only shuffle or build the data."""
    loader = passes[0].loader
    needed = (
        {1, 2} if loader["stream"] else {0, 1} if len(passes[0].batches) >= 2 * loader["workers"] else {0}
    )
    holders: dict[tuple[str, str], set[int]] = defaultdict(set)
    for worker in recording.workers_of(process):
        if (worker.start.get("loader"), worker.start.get("epoch")) != (loader["id"], 0):
            continue
        draws = worker.events["worker-draws"]
        for draw in (draw for draw in draws if draw["fetch_number"] == min(needed)):
            if needed <= {
                other["fetch_number"] for other in draws if other["generator"] == draw["generator"]
            }:
                holders[draw["generator"], draw["state"]].add(draw["worker"])
    for (generator, _), workers in holders.items():
        if len(workers) > 1:
            finding = _finding(
                "data-overlap",
                f"{len(workers)} of the loader's workers apply the same random draws to different samples",
                [process],
                [loader["fetch"], loader["site"]],
                "reseed it in a worker_init_fn, from torch.utils.data.get_worker_info().seed",
            )
            finding.notes.append(
                f"each worker draws from its own copy of {generator}, and the copies have one state"
            )
            return finding
    return None


def _stale_shuffle(process: Process, passes: list[Epoch]) -> Finding | None:
    loader = passes[0].loader
    by_index = all(epoch.has_indices for epoch in passes)
    orders = [epoch.samples(by_index, epoch.batches) for epoch in passes]
    # A sampler of the user's own shows its intent by seeding a generator as it begins to iterate.
    seeds = (event["site"] for event in process.events["seed"] + process.events["draw"])
    meant = loader["shuffles"] or (
        by_index and any(frame.function == "__iter__" for site in seeds for frame in site)
    )
    if not meant or len(orders) < 2 or any(a != b for order in orders for a, b in zip(order, orders[0])):
        return None
    choices = len(set(orders[0]))
    odds = sum(math.log(math.perm(choices, min(len(set(order)), choices, 20))) for order in orders[1:])
    if odds < math.log(LONGEST_ODDS) or (by_index and orders[0] == sorted(orders[0])):
        return None
    return _finding(
        "stale-shuffle",
        f"the loader is meant to shuffle, but gave the same order in all {len(orders)} epochs",
        [process],
        [loader["site"], passes[0].site],
        "call sampler.set_epoch(epoch) before each epoch"
        if "Distributed" in loader["sampler"]
        else "seed the shuffle once, or with seed + epoch, not with one seed before each epoch",
    )
