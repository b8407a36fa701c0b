"""stale-shuffle: a loader that is meant to shuffle, and gives one order in every epoch."""

import math

from ...records.events import Draw, Seed, Step
from ...records.finding import Finding
from ...records.process import Process
from ..epochs import Epoch
from .samples import data_finding

LONGEST_ODDS = 1e5  # a repeated order this unlikely is no accident


def stale_shuffle(process: Process, passes: list[Epoch]) -> Finding | None:
    loader = passes[0].loader
    optimizers = {step.step: step.optimizer for step in process.all(Step)}
    trains = [optimizers.get(epoch.batches[0].step) for epoch in passes]
    passes = [epoch for epoch, one in zip(passes, trains) if one in (trains[0], None)]  # a sweep starts over
    by_index = all(epoch.has_indices for epoch in passes)
    orders = [epoch.samples(by_index, epoch.batches) for epoch in passes]
    # A sampler of the user's own shows its intent by seeding a generator as it begins to iterate.
    seeds = (event.site for event in process.all(Seed) + process.all(Draw))
    meant = loader.shuffles or (
        by_index and any(frame.function == "__iter__" for site in seeds for frame in site)
    )
    if not meant or len(orders) < 2 or any(a != b for order in orders for a, b in zip(order, orders[0])):
        return None
    choices = len(set(orders[0]))
    odds = sum(math.log(math.perm(choices, min(len(set(order)), choices, 20))) for order in orders[1:])
    if odds < math.log(LONGEST_ODDS) or (by_index and orders[0] == sorted(orders[0])):
        return None
    advice = "seed the shuffle once, or with seed + epoch"
    advice = "call sampler.set_epoch(epoch) before each epoch" if "Distributed" in loader.sampler else advice
    return data_finding(
        "stale-shuffle",
        f"the loader is meant to shuffle, but gave the same order in all {len(orders)} epochs",
        [process],
        [loader.site, passes[0].site],
        advice
        + "; persistent workers keep the data set as it first was" * (loader.stream and loader.workers > 0),
    )
