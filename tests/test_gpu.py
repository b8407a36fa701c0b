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
two_gpus = pytest.mark.gpu(2)
ON_NCCL = {"backend": "nccl", "timeout": 120}  # on one GPU, the ranks share it


def train(rank, world_size, bypass=False):
    ddpkit.seed_everything(rank)
    model, optimizer = setup(rank)
    for _ in range(3):
        step(model.module if bypass else model, optimizer)
    return torch.cuda.current_device(), dist.get_backend(), model.module


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=two_gpus)])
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


def test_ranks_stuck_in_nccl_are_diagnosed_and_stopped():
    def job(rank, world_size):
        print(os.getpid())
        flag = batch()
        dist.all_reduce(flag)
        if rank == 0:
            dist.broadcast(flag, src=0)
        dist.barrier()

    run = ddpkit.launch(job, allow_failure=True, **ON_NCCL)
    assert "broadcast" in only_error(run, "collective-mismatch").headline
    assert all(is_gone(int(output.split()[0])) for output in printed(run))
    assert ddpkit.launch(train, **ON_NCCL).findings == []


def test_a_cycle_across_nccl_groups():
    def job(rank, world_size):
        groups = [dist.new_group(), dist.new_group()]
        for group in groups + (groups[::-1] if rank else groups):
            dist.all_reduce(batch(), group=group)
        torch.cuda.synchronize()

    finding = only_error(ddpkit.launch(job, allow_failure=True, **ON_NCCL), "collective-mismatch")
    assert "wait for each other" in finding.headline


def test_a_slow_rank_under_nccl_is_healthy():
    def job(rank, world_size):
        time.sleep(3 * rank)
        return train(rank, world_size)

    assert ddpkit.launch(job, **ON_NCCL).findings == []


def test_two_ranks_train_under_nccl_on_one_gpu():
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    run = ddpkit.launch(train, env={"CUDA_VISIBLE_DEVICES": first}, **ON_NCCL)
    assert ([result[:2] for result in run.results], run.findings) == ([(0, "nccl")] * 2, [])


def exchange(rank, world_size, how):
    parcel, received = torch.full((2**20,), float(rank), device="cuda"), torch.empty(2**20, device="cuda")
    send, receive = dist.P2POp(dist.isend, parcel, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)
    if how == "isend first":
        works = [dist.isend(parcel, 1 - rank), dist.irecv(received, 1 - rank)]
    else:
        works = dist.batch_isend_irecv([send, receive] if how == "batch" else [receive])
    for work in works:
        work.wait()
    return received[0].item()


def test_a_batch_of_transfers_is_healthy():
    run = ddpkit.launch(exchange, args=["batch"], **ON_NCCL)
    assert (run.results, run.findings) == ([1.0, 0.0], [])


@pytest.mark.parametrize("how", ["isend first", "batch of receives"])
def test_transfers_that_nccl_cannot_finish_are_diagnosed(how):
    run = ddpkit.launch(exchange, args=[how], allow_failure=True, **ON_NCCL)
    assert "wait for each other" in only_error(run, "collective-mismatch").headline


def test_ranks_that_both_isend_first_do_not_finish_when_left_alone():
    options = {**ON_NCCL, "timeout": 20, "watch": "off"}
    assert ddpkit.launch(exchange, args=["isend first"], allow_failure=True, **options).outcome != "finished"


def test_two_backends_in_a_group_and_tags_are_not_blamed():
    def job(rank, world_size):
        group = dist.new_group(backend="cpu:gloo,cuda:nccl")
        tensors = [torch.ones(2, device="cuda"), torch.ones(3)]
        dist.all_reduce(batch(), group=group)  # the first call waits for NCCL to connect
        works = [dist.all_reduce(one, group=group, async_op=True) for one in tensors[:: -1 if rank else 1]]
        for work in works:
            work.wait()
        dist.recv(tensors[0], 0, tag=1) if rank else dist.send(tensors[0], 1, tag=2)

    assert ddpkit.launch(job, **ON_NCCL).findings == []


@pytest.mark.parametrize(
    "mistake",
    [
        lambda rank, world_size: dist.all_reduce(torch.ones(2)),
        lambda rank, world_size: batch() + batch().cpu(),
        lambda rank, world_size: batch().numpy(),
    ],
    ids=["to NCCL", "mixed", "to NumPy"],
)
def test_cudas_own_errors_about_devices_are_explained(mistake):
    finding = only_error(ddpkit.launch(mistake, world_size=1, allow_failure=True), "device-misplaced")
    assert finding.basis == "observed"
