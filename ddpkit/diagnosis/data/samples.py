"""What the checks on loaders share: counting repeated samples, and wording a finding."""

from collections import defaultdict

from ...records.calls import Site
from ...records.finding import Finding, few
from ...records.process import Process
from ..epochs import Sample
from ..passes import with_caller


def repeats(shares: list[list[Sample]], by_index: bool, padding: set[Sample]) -> tuple[int, int, bool]:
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


def data_finding(
    kind: str, headline: str, processes: list[Process], sites: list[Site], advice: str
) -> Finding:
    locations = [at for site in sites for process in processes for at in process.locate(with_caller(site), 2)]
    numbers = [process.rank for process in processes if process.rank is not None]
    return Finding(kind, "error", headline, numbers, None, few(locations), help=advice + " (lesson 06)")


def sharding_advice(loader: dict[str, object]) -> str:
    if loader.stream:
        return "an IterableDataset must shard itself, by rank and by worker (get_worker_info)"
    if loader.replacement:
        return "give the sampler a generator seeded with seed + rank"
    if "Distributed" in str(loader.sampler):
        return (
            "give DistributedSampler the same seed, epoch and data on every rank, and each rank's own number"
        )
    return (
        "give the loader sampler=DistributedSampler(dataset), "
        "or cut shards that do not overlap from one order that all ranks share"
    )
