"""Calls that are for the wrong key, or on the wrong group."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support import only_error, setup, step

import ddpkit


def total(value):
    dist.all_reduce(value)
    return value


def in_a_helper(metrics):
    for _, (name, value) in enumerate(metrics.items()):
        print(name, total(value))


def in_a_comprehension(metrics):
    return {name: total(metrics[name]) for name in metrics}


def by_value(metrics):
    meter = SimpleNamespace(sums=metrics)
    for value in meter.sums.values():
        dist.all_reduce(value, async_op=True).wait()


def from_a_list_of_keys(metrics):
    names = list(metrics)
    for name in names:
        total(metrics[name])


def in_sorted_order(metrics):
    return [total(value) for _, value in sorted(metrics.items())]


def with_the_key_attached(metrics):
    for pair in metrics.items():
        dist.all_gather_object([None, None], pair)


def files_of_its_own(metrics):
    files = {f"part-{dist.get_rank()}-{name}": value for name, value in metrics.items()}
    return [total(files[name]) for name in files]


def shards_in_its_own_order(metrics):
    for name in [f"{name}.bin" for name in metrics]:
        total(torch.tensor(len(name)))
    for index in torch.randperm(4, generator=torch.Generator().manual_seed(dist.get_rank())).tolist():
        total(torch.tensor(index))


def tasks_in_its_own_order(metrics):
    model, optimizer = setup(dist.get_rank())
    for _ in metrics:
        total(step(model, optimizer).detach())


def job(rank, world_size, reduce):
    names = ["loss", "top1", "top5"] if rank else ["loss", "top5", "top1"]
    reduce({name: torch.ones(()) for name in names})


@pytest.mark.parametrize("reduce", [in_a_helper, in_a_comprehension, by_value, from_a_list_of_keys])
def test_keys_in_different_orders_are_named(reduce):
    finding = only_error(ddpkit.launch(job, args=(reduce,), device="cpu"), "collective-mismatch")
    assert "for 'top5' is paired with rank 1's for 'top1'" in finding.headline


@pytest.mark.parametrize(
    "reduce",
    [
        in_sorted_order,
        with_the_key_attached,
        files_of_its_own,
        shards_in_its_own_order,
        tasks_in_its_own_order,
    ],
)
def test_loop_variables_may_differ_by_rank(reduce):
    assert ddpkit.launch(job, args=(reduce,), device="cpu").findings == []


def members_forget(rank, world_size):
    dist.new_group([0, 1])
    if rank < 2:
        dist.all_reduce(torch.ones(1))
    dist.barrier()


def one_member_forgets(rank, world_size):
    pair = dist.new_group([0, 1])
    if rank == 0:
        dist.all_reduce(torch.ones(1), group=pair)
    if rank == 1:
        dist.all_reduce(torch.ones(1))


def a_stray_call(rank, world_size):
    dist.new_group([0, 1])
    if rank == 0:
        dist.all_reduce(torch.ones(1))
    dist.barrier()


@pytest.mark.parametrize("job", [members_forget, one_member_forgets, a_stray_call])
def test_a_forgotten_group_is_named_where_the_record_shows_it(job):
    run = ddpkit.launch(job, world_size=3, allow_failure=True, device="cpu")
    assert ("group=" in only_error(run, "collective-mismatch").help) == (job is not a_stray_call)
