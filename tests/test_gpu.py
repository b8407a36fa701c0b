"""The CUDA and NCCL claims. `make test-gpu` runs these with every other test marked gpu."""

import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import batch, is_gone, only_error, printed, setup, sources, step
from torch import nn

import ddpkit

pytestmark = pytest.mark.gpu
on_nccl = pytest.mark.gpu(2)


def train(rank, world_size, bypass=False):
    ddpkit.seed_everything(rank)
    model, optimizer = setup(rank)
    for _ in range(3):
        step(model.module if bypass else model, optimizer)
    return torch.cuda.current_device(), dist.get_backend(), model.module


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=on_nccl)])
def test_each_rank_gets_its_own_gpu_and_results_come_back_on_the_cpu(world_size):
    torch.ones(1, device="cuda")  # a kernel that has started CUDA can still launch
    run = ddpkit.launch(train, world_size=world_size)
    assert [result[:2] for result in run.results] == [(rank, "nccl") for rank in range(world_size)]
    assert all(parameter.is_cpu for parameter in run.results[-1][2].parameters())
    assert run.findings == []


def test_more_ranks_than_gpus_share_them_over_gloo():
    run = ddpkit.launch(train, world_size=torch.cuda.device_count() + 1)
    assert (run.results[-1][:2], run.findings) == ((0, "gloo"), [])


def test_watching_changes_nothing_on_cuda():
    off, watched = ddpkit.launch(train, watch="off"), ddpkit.launch(train, watch="ops")
    assert ddpkit.compare(off, watched).identical


def test_drift_is_found_on_cuda():
    assert only_error(ddpkit.launch(train, args=(True,)), "replica-drift").step == 1


def test_the_users_line_is_known_though_backward_runs_on_another_thread():
    calls = ddpkit.launch(train).calls.query("origin == 'gradients'")
    assert len(calls) == 6
    assert all(file.endswith("support.py") for file in calls.file)


def test_running_out_of_memory_names_the_rank():
    def job(rank, world_size):
        torch.empty(1 << 50 if rank else 1, device="cuda")
        time.sleep(3000)

    finding = only_error(ddpkit.launch(job, allow_failure=True), "rank-failed")
    assert (finding.ranks, "OutOfMemoryError" in finding.headline) == ([1], True)
    assert "batch size" in finding.help


def test_an_unseeded_cuda_generator_is_named():
    def job(rank, world_size):
        torch.default_generator.manual_seed(0)
        return torch.rand(3, device="cuda")

    finding = only_error(ddpkit.check(job), "unseeded-rng")
    assert ("CUDA generator" in finding.headline, finding.basis) == (True, "confirmed")


def test_atomic_adds_are_found_and_the_flag_confirmed():
    def job(rank, world_size):
        torch.backends.cudnn.deterministic = True
        model, optimizer = setup(rank, lambda: nn.Conv2d(3, 8, 1))
        for _ in range(5):
            images = torch.randn(8, 3, 16, 16, device="cuda")
            step(lambda x: F.interpolate(model(x), size=250, mode="bilinear"), optimizer, images)

    finding = only_error(ddpkit.check(job, world_size=1), "nondeterministic-op")
    assert ("F.interpolate" in sources(finding), finding.basis) == (True, "confirmed")


@on_nccl
def test_ranks_stuck_in_nccl_are_diagnosed_and_stopped():
    def job(rank, world_size):
        print(os.getpid())
        flag = batch()
        dist.all_reduce(flag)
        if rank == 0:
            dist.broadcast(flag, src=0)
        dist.barrier()

    run = ddpkit.launch(job, allow_failure=True)
    assert "broadcast" in only_error(run, "collective-mismatch").headline
    assert all(is_gone(int(output.split()[0])) for output in printed(run))
    assert ddpkit.launch(train).findings == []


@on_nccl
def test_a_cycle_across_nccl_groups():
    def job(rank, world_size):
        groups = [dist.new_group(), dist.new_group()]
        for group in groups + (groups[::-1] if rank else groups):
            dist.all_reduce(batch(), group=group)
        torch.cuda.synchronize()

    finding = only_error(ddpkit.launch(job, allow_failure=True), "collective-mismatch")
    assert "wait for each other" in finding.headline


@on_nccl
def test_a_slow_rank_under_nccl_is_healthy():
    def job(rank, world_size):
        time.sleep(3 * rank)
        return train(rank, world_size)

    assert ddpkit.launch(job).findings == []
