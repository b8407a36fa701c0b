"""Steps and drift in jobs that have no torch.optim optimizer."""

import copy

import pytest
import torch
import torch.distributed as dist
from support import batch, errors, net, only_error, setup, step
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpkit


def descend(weights, gradients, average=False):
    for weight, gradient in zip(weights, gradients):
        if average:
            dist.all_reduce(gradient)
        weight.data -= 0.01 * gradient


def train(rank, world_size, how, average, steps=5):
    torch.manual_seed(0)
    model = DDP(net()) if "DDP" in how else net()
    weights = list(model.parameters())
    torch.manual_seed(rank)
    for _ in range(steps):
        loss = model(batch()).square().mean()
        if "backward" in how:
            model.zero_grad()
            loss.backward()
            descend(weights, [weight.grad for weight in weights], average)
        else:
            descend(weights, torch.autograd.grad(loss, weights), average)


@pytest.mark.parametrize(
    ("how", "words"),
    [("DDP, grad", "torch.autograd.grad"), ("grad", "torch.autograd.grad"), ("backward", "nothing averages")],
)
def test_an_update_by_hand_drifts_unless_it_is_averaged(how, words):
    finding = only_error(ddpkit.launch(train, args=(how, False), device="cpu"), "replica-drift")
    assert (words in finding.headline, finding.step) == (True, 1)
    healthy = ddpkit.launch(train, args=(how, True), device="cpu")
    assert (healthy.findings, healthy._recording.ranks[0].steps) == ([], 5)


@pytest.mark.parametrize(("length", "outcome"), [(4, "finished"), (10**9, "step-limit")])
def test_the_step_limit_counts_updates_by_hand(length, outcome):
    report = ddpkit.check(train, args=("DDP, backward", False, length), steps=4, repeats=1, device="cpu")
    assert (report.verdict, report.coverage["steps"], report.runs[0].outcome) == ("ok", 4, outcome)


def test_a_local_rule_with_no_gradients_drifts():
    def job(rank, world_size):
        torch.manual_seed(rank)
        model = DDP(torch.nn.Linear(4, 2))
        with torch.no_grad():
            for _ in range(4):
                inputs = batch()
                model.module.weight += 0.01 * model(inputs).T @ inputs

    assert "by hand" in only_error(ddpkit.launch(job, device="cpu"), "replica-drift").headline


def gradient_penalty(rank, world_size):
    torch.manual_seed(rank)
    model = DDP(net())
    for _ in range(4):
        inputs = batch().requires_grad_()
        score = model(inputs).sum()
        [slope] = torch.autograd.grad(score, inputs, create_graph=True)
        model.zero_grad()
        (score + slope.square().sum()).backward()
        descend(model.parameters(), [weight.grad for weight in model.parameters()])


def rank_0_validates_with_an_average(rank, world_size):
    torch.manual_seed(rank)
    model = DDP(net())
    average = copy.deepcopy(model.module)

    def swap():
        for ours, theirs in zip(model.parameters(), average.parameters()):
            ours.data, theirs.data = theirs.data, ours.data

    for _ in range(4):
        model.zero_grad()
        model(batch()).sum().backward()
        descend(model.parameters(), [weight.grad for weight in model.parameters()])
        if rank == 0:
            swap()
            with torch.no_grad():
                model.module(batch())
            swap()
        dist.barrier()
    if rank == 0:
        swap()


def inner_loop(rank, world_size):
    model, optimizer = setup(rank)
    for _ in range(4):
        fast = copy.deepcopy(model.module)
        for _ in range(2):
            descend(fast.parameters(), torch.autograd.grad(fast(batch()).sum(), list(fast.parameters())))
        step(model, optimizer)


@pytest.mark.parametrize("job", [gradient_penalty, rank_0_validates_with_an_average, inner_loop])
def test_no_false_alarm(job):
    run = ddpkit.launch(job, device="cpu")
    assert (run.findings, run._recording.ranks[1].steps) == ([], 4)


def test_an_inner_loop_with_no_optimizer_at_all_is_not_judged():
    def job(rank, world_size):
        torch.manual_seed(0)
        model = net()
        torch.manual_seed(rank)
        for _ in range(3):
            fast = copy.deepcopy(model)
            for _ in range(2):
                descend(fast.parameters(), torch.autograd.grad(fast(batch()).sum(), list(fast.parameters())))
            moves = [old.data - new.data for old, new in zip(model.parameters(), fast.parameters())]
            descend(model.parameters(), moves, average=True)

    run = ddpkit.launch(job, device="cpu")
    assert (errors(run), "inner loop" in str(run)) == ([], True)
