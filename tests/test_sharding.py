import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import only_error, setup, sources, step
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    get_worker_info,
)

import ddpkit
from ddpkit.diagnosis.checklist import checklist
from ddpkit.diagnosis.single_run import diagnose
from ddpkit.records.events import Batch


def rows(count=60, seed=0):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))


class Noisy(Dataset):
    def __init__(self, noise=lambda self: torch.randn(4)):
        self.rows, self.noise, self.rng = rows(), noise, random.Random(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + self.noise(self)


class Synthetic(Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return torch.randn(4)


class Stream(IterableDataset):
    def __init__(self, by_rank=True, by_worker=True, shuffle=False):
        self.by_rank, self.by_worker, self.shuffle = by_rank, by_worker, shuffle
        self.rank, self.rng = dist.get_rank(), np.random.default_rng(0)

    def __iter__(self):
        mine = rows()[self.rng.permutation(60)] if self.shuffle else rows()
        mine = mine[self.rank :: 2] if self.by_rank else mine
        worker = get_worker_info()
        yield from mine[worker.id :: 2] if worker and self.by_worker else mine


def train(rank, world_size, make_loader, epochs=2):
    model, optimizer = setup(rank)
    loader = make_loader(rank)
    for epoch in range(epochs):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for inputs in loader:
            step(model, optimizer, inputs)


def sharded(dataset, **options):
    return DataLoader(dataset, 5, sampler=DistributedSampler(dataset), **options)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


class Reshuffled(RandomSampler):
    def __iter__(self):
        return iter(torch.randperm(len(self), generator=seeded(0)).tolist())


OVERLAPS = {
    "no sampler, though augmented": (lambda rank: DataLoader(Noisy(), 6, shuffle=True), "60 of 60 samples"),
    "a sampler seed for each rank": (
        lambda rank: DataLoader(rows(), 6, sampler=DistributedSampler(rows(), seed=rank)),
        "shards of ranks 0, 1 overlap",
    ),
    "slices that overlap": (lambda rank: DataLoader(rows()[24 * rank :][:36], 6), "12 of 60 samples"),
    "subsets that overlap a little": (
        lambda rank: DataLoader(Subset(rows(), range(28 * rank, 28 * rank + 32)), 8),
        "4 of 60 samples",
    ),
    "one seed for draws with replacement": (
        lambda rank: DataLoader(rows(), 6, sampler=WeightedRandomSampler([1] * 60, 30, generator=seeded(0))),
        "same samples in the same order",
    ),
    "a stream not cut by rank": (lambda rank: DataLoader(Stream(by_rank=False), 5), "same samples"),
    "a stream not cut by worker": (
        lambda rank: DataLoader(Stream(by_worker=False), 5, num_workers=2),
        "workers repeat each other",
    ),
    "a generator copied to workers": (
        lambda rank: sharded(Noisy(lambda self: self.rng.random()), num_workers=2),
        "dataset.rng",
    ),
    "workers given one seed": (
        lambda rank: sharded(
            Noisy(lambda self: np.random.rand()), num_workers=2, worker_init_fn=lambda _: np.random.seed(1)
        ),
        "same random draws",
    ),
}


@pytest.mark.parametrize("name", OVERLAPS)
def test_overlap_is_named(name):
    make_loader, words = OVERLAPS[name]
    assert words in str(only_error(ddpkit.launch(train, args=(make_loader,), device="cpu"), "data-overlap"))


def test_a_shuffle_that_is_reseeded_each_epoch_is_stale():
    def make_loader(rank):
        return DataLoader(rows(seed=rank), 6, sampler=Reshuffled(range(60)))

    assert (
        "all 2 epochs"
        in only_error(ddpkit.launch(train, args=(make_loader,), device="cpu"), "stale-shuffle").headline
    )


def test_a_split_made_by_slicing_is_seen_by_content():
    def job(rank, world_size):
        model, optimizer = setup(rank)
        shuffled = rows()[torch.randperm(60)]
        for inputs in DataLoader(shuffled[:40], 8):
            step(model, optimizer, inputs)
        with torch.no_grad():
            return [model(inputs).sum() for inputs in DataLoader(shuffled[40:], 8)]

    assert "validation split" in only_error(ddpkit.launch(job, device="cpu"), "data-overlap").headline


HEALTHY = {
    "padding": lambda rank: sharded(rows(61)),
    "workers with their own seeds": lambda rank: sharded(Noisy(), num_workers=2, persistent_workers=True),
    "data of its own under the same indices": lambda rank: DataLoader(rows(seed=rank), 6),
    "data made up on the spot": lambda rank: DataLoader(Synthetic(), 6),
    "replacement": lambda rank: DataLoader(rows(), 6, sampler=RandomSampler(rows(), True, 30)),
    "replacement by hand": lambda rank: DataLoader(rows(), 6, sampler=torch.randint(60, (60,)).tolist()),
    "not meant to shuffle": lambda rank: DataLoader(
        rows(), 6, sampler=DistributedSampler(rows(), shuffle=False)
    ),
    "few distinct values": lambda rank: DataLoader((rows(seed=rank) > 0).float(), 6),
    "a stream cut both ways": lambda rank: DataLoader(Stream(), 5, num_workers=2),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm(name):
    run = ddpkit.launch(train, args=(HEALTHY[name],), device="cpu")
    assert run._recording.ranks[0].all(Batch)
    assert run.findings == []


def test_equal_draws_that_shard_the_data_are_no_fault():
    def make_loader(rank):
        return DataLoader(Stream(shuffle=True), 5, num_workers=2)

    assert ddpkit.launch(train, args=(make_loader, 1), device="cpu").findings == []


@pytest.mark.parametrize("share", ["rows", "batches"])
def test_ranks_may_take_their_share_after_the_loader(share):
    def job(rank, world_size):
        model, optimizer = setup(rank)
        for number, inputs in enumerate(DataLoader(rows(), 6)):
            if share == "rows" or number % 2 == rank:
                step(model, optimizer, inputs[rank::2] if share == "rows" else inputs)

    assert ddpkit.launch(job, device="cpu").findings == []


def test_validation_in_the_middle_of_training_is_not_training():
    def job(rank, world_size):
        model, optimizer = setup(rank)
        validation = iter(DataLoader(rows(seed=9), 5))
        for inputs in sharded(rows()):
            step(model, optimizer, inputs)
            held_back = next(validation)
            with torch.no_grad():
                model(held_back)

    assert ddpkit.launch(job, device="cpu").findings == []


def test_a_sweep_may_give_each_model_the_same_order():
    def job(rank, world_size):
        for _ in range(3):
            train(rank, world_size, lambda rank: sharded(rows()), epochs=1)

    assert ddpkit.launch(job, device="cpu").findings == []


def test_tensor_parallel_ranks_share_their_data_on_purpose():
    def job(rank, world_size):
        torch.manual_seed(rank)
        part = torch.nn.Linear(4, 2)
        optimizer = torch.optim.SGD(part.parameters())
        for inputs in DataLoader(rows(), 6):
            dist.all_reduce(step(part, optimizer, inputs).detach())

    assert [finding.kind for finding in ddpkit.launch(job, device="cpu").findings] == ["not-checked"]


def by_hand(rank, world_size, pick, wrapped=True, steps=24):
    """`pick(rank, step)` chooses among batches that were cut with no loader."""
    if wrapped:
        model, optimizer = setup(rank)
    else:
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters())
    batches = rows(600).split(6)
    for number in range(steps):
        optimizer.zero_grad()
        model(batches[pick(rank, number)]).square().mean().backward()
        for parameter in () if wrapped else model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()


SAME_INPUTS = {
    "in the same order": lambda rank, number: number % 5,
    "some steps apart": lambda rank, number: number + 14 * rank,
    "in another order": lambda rank, number: random.Random(rank).sample(range(24), 24)[number],
}
OTHER_INPUTS = {
    "constant": lambda rank, number: 0,
    "sharded": lambda rank, number: 2 * number + rank,
    "shards that swap in each epoch": lambda rank, number: (2 * number + rank) % 9,
    "chance repeats": lambda rank, number: random.Random(100 * rank + number).randrange(20),
    "one shared warm-up batch": lambda rank, number: number and 2 * number + rank,
}


@pytest.mark.parametrize("words", SAME_INPUTS)
def test_the_same_inputs_with_no_loader_are_an_error(words):
    run = ddpkit.launch(by_hand, args=(SAME_INPUTS[words],), device="cpu")
    assert words in only_error(run, "data-overlap").headline


def test_the_same_inputs_are_seen_with_no_ddp_wrapper():
    run = ddpkit.launch(by_hand, args=(SAME_INPUTS["in the same order"], False), device="cpu")
    assert "model(batches" in sources(only_error(run, "data-overlap"))
    assert ddpkit.launch(by_hand, args=(OTHER_INPUTS["sharded"], False), device="cpu").findings == []


@pytest.mark.parametrize("name", OTHER_INPUTS)
def test_other_inputs_with_no_loader_are_no_fault(name):
    run = ddpkit.launch(by_hand, args=(OTHER_INPUTS[name],), device="cpu")
    assert run.findings == []
    status = {row.check: row.status for row in checklist([diagnose(run._recording)], {}, [])}
    assert status["Ranks train on different samples"] == ("not checked" if name == "constant" else "passed")


def test_ranks_may_start_at_even_distances_round_the_data():
    run = ddpkit.launch(
        by_hand, args=(lambda rank, number: (number + 10 * rank) % 30,), world_size=3, device="cpu"
    )
    assert run.findings == []


def test_ranks_that_exchange_activations_may_share_their_inputs():
    def job(rank, world_size):
        torch.manual_seed(0)
        layer = torch.nn.Linear(4, 2)
        optimizer = torch.optim.SGD(layer.parameters())
        for inputs in rows().split(6):
            partial = layer(inputs)
            dist.all_reduce(partial.detach())
            partial.square().mean().backward()
            optimizer.step()

    assert ddpkit.launch(job, device="cpu").findings == []
