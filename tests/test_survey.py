"""Under `check`, the survey of ops rests in steps that show nothing new."""

import pytest
import torch
import torch.nn.functional as F
from support import batch, only_error, setup, sources, step
from torch.utils._python_dispatch import _get_current_dispatch_mode

import ddpkit


def train(rank, world_size, late=lambda loss: loss):
    model, optimizer = setup(rank)
    surveyed = []
    for number in range(20):
        surveyed.append(_get_current_dispatch_mode() is not None)
        optimizer.zero_grad()
        loss = model(batch()).square().mean()
        (late(loss) if number >= 12 else loss).backward()
        optimizer.step()
    return surveyed


def test_most_steps_are_not_surveyed():
    surveyed = ddpkit.check(train, repeats=1, device="cpu").runs[0].results[0]
    assert (surveyed[0], any(surveyed[5:])) == (True, False)


def validates(loss):
    with torch.no_grad():
        torch.zeros(2).index_add_(0, torch.tensor([0, 0]), torch.ones(2))
    return loss


def adds_a_term(loss):
    return F.interpolate(loss.expand(1, 1, 2, 2), scale_factor=2, mode="bilinear").mean()


@pytest.mark.parametrize(("late", "source"), [(validates, "index_add_"), (adds_a_term, "F.interpolate")])
def test_ops_on_a_new_path_are_still_surveyed(late, source):
    report = ddpkit.check(train, args=(late,), repeats=1, device="cpu")
    [risk] = [finding for finding in report.findings if finding.kind == "gpu-nondeterministic-op"]
    assert source in sources(risk)


def test_a_late_draw_from_a_generator_object_is_still_named():
    def noisy(loss):
        generator = torch.Generator()
        generator.seed()
        return loss * torch.rand((), generator=generator)

    def job(rank, world_size):
        train(rank, world_size, noisy)

    assert "torch.Generator" in only_error(ddpkit.check(job, device="cpu"), "unseeded-rng").headline


@pytest.mark.parametrize("whole_step", [False, True])
def test_resting_changes_no_bit_and_compiles_nothing_anew(whole_step):
    def job(rank, world_size):
        model, optimizer = setup(rank)
        compiled = model if whole_step else torch.compile(model, backend="aot_eager")
        take_step = torch.compile(step, backend="aot_eager") if whole_step else step
        for _ in range(8):
            take_step(compiled, optimizer, batch())
            with torch.inference_mode():
                model.module(batch())
        return model.state_dict(), torch._dynamo.utils.counters["stats"]["unique_graphs"]

    checked = ddpkit.check(job, repeats=1, device="cpu").runs[0]
    assert ddpkit.compare(checked, ddpkit.launch(job, watch="off", device="cpu")).identical
