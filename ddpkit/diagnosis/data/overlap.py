"""data-overlap between ranks, from the samples that their loaders really delivered."""

from collections.abc import Iterator
from typing import NamedTuple

from ...records.events import Backward, Model, Step
from ...records.finding import Finding, count, name_ranks
from ...records.process import Process
from ...records.recording import Ranks, Recording
from ..epochs import Epoch, Sample, by_loader, epochs_of
from . import same_inputs
from .samples import data_finding, repeats, sharding_advice
from .stale_shuffle import stale_shuffle
from .workers import repeated_draws, repeated_samples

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
            repeated_samples(process, passes[0]) or repeated_draws(recording, process, passes)
            for process, passes in loaders
        ),
        (stale_shuffle(process, passes) for process, passes in loaders),
    )
    across, workers, stale = (next(filter(None, check), None) for check in checks)
    if across and workers:  # a stream that nobody shards repeats in both ways
        across.notes.append(workers.headline)
    if not loaders:
        across = next(filter(None, (same_inputs.find(ranks, team) for team in _teams(ranks))), None)
    return list(filter(None, (across or workers, stale)))


class Evidence(NamedTuple):
    """What the search for overlap rests on, or else why there was none."""

    seen: str = ""
    obstacle: str = ""


def evidence(ranks: Ranks) -> Evidence:
    teams = [team for team in _teams(ranks) if len(team) > 1]
    if not teams:
        return Evidence(obstacle="no ranks were seen to average their gradients")
    process = ranks[teams[0][0]]
    trained = [epoch for epoch in epochs_of(process) if epoch.trained]
    judged = [epoch for epoch in trained if not epoch.sliced and not _is_local(process, epoch)]
    if judged:
        return Evidence(count(sum(len(epoch.trained) for epoch in judged), "batch"))
    if trained:
        return Evidence(obstacle="the ranks cut up their loader's batches, or did not average over them")
    fed = same_inputs.fed_to(process, teams[0])
    if fed.can_be_judged:
        return Evidence(f"the model's inputs in {count(len(fed.inputs), 'pass')}, with no DataLoader")
    if fed.shares_work:
        return Evidence(obstacle="the ranks exchange activations, so they may share inputs on purpose")
    return Evidence(obstacle="no DataLoader fed a training step, and too few distinct inputs were seen")


def _teams(ranks: Ranks) -> list[list[int]]:
    """The sets of ranks that average gradients. Tensor and pipeline parallel ranks share data on purpose."""
    teams = set()
    by_hand = len({_first_update(process) for process in ranks.values() if process.steps}) == 1
    for process in ranks.values():
        teams |= {process.group(model.group).members for model in process.all(Model)}
        for call in set(process.calls):
            sharded = call.origin == "gradients" and call.op.startswith("reduce_scatter")
            if sharded or (by_hand and call.op == "all_reduce" and not process.all(Model)):
                teams.add(call.group.members)
    return [[rank for rank in team if rank in ranks] for team in sorted(teams)]


def _first_update(process: Process) -> str:
    """The first step's gradients, or its weights where it was written by hand and has none on record."""
    step = process.all(Step)[0]
    return str(step.after if "began" in step else step.grads)


def _indexed(epochs: list[Epoch]) -> bool:
    """Indices see through augmentation, but only mean the same where the data set is the same."""
    datasets = {epoch.loader.dataset for epoch in epochs}
    return len(datasets) == 1 and "" not in datasets and all(epoch.has_indices for epoch in epochs)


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
            if (
                len(epochs) < 2
                or any(epoch.sliced for epoch in epochs)
                or _is_local(ranks[readers[0]], epochs[0])
            ):
                continue
            by_index, described = _indexed(epochs), epochs[0].loader
            shares = [epoch.samples(by_index) for epoch in epochs]
            shared, total, same = repeats(shares, by_index, _padding(epochs, by_index))
            if not shared or (described.replacement and not same):
                continue
            who = name_ranks(readers)
            if same:
                headline = (
                    f"{who} train on the same samples in the same order, so the extra ranks add nothing"
                )
            else:
                headline = (
                    f"the shards of {who} overlap: "
                    f"{shared:,} of {count(total, 'sample')} reach more than one rank"
                )
            processes = [ranks[rank] for rank in readers]
            finding = data_finding(
                "data-overlap",
                headline,
                processes,
                [described.site, epochs[0].site],
                sharding_advice(described),
            )
            finding.notes.append(
                f"seen in epoch {number}, "
                f"from the {'indices' if by_index else 'content'} of {count(total, 'sample')}"
            )
            yield finding


def _is_local(process: Process, epoch: Epoch) -> bool:
    """Whether DDP sat this pass out, as when every rank fits a temperature to the same validation set."""
    first, last = epoch.batches[0], epoch.batches[-1]
    during = process.calls[first.at : last.at + 1]
    averaged = any(call.origin == "gradients" for call in during)
    if not process.all(Backward):  # what torch.autograd.grad gives is averaged by hand
        averaged = any(call.op == "all_reduce" for call in during)
    return bool(process.all(Model)) and len(epoch.batches) > 1 and not averaged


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
            return data_finding(
                "data-overlap",
                "the ranks disagree on the train and validation split: "
                f"rank {other} trains on {len(leaked[other]):,} "
                f"of the {count(len(held_back), 'sample')} that rank {rank} validates on",
                [ranks[member] for member in team],
                [loader.split, trained[rank][0].loader.site, loader.site],
                "split with a generator that has the same seed on every rank: "
                "random_split(..., generator=torch.Generator().manual_seed(0))",
            )
    return None
