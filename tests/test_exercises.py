"""Near misses: attempts that look right must hear "not yet", and why. test_lessons.py runs the solutions."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler

from ddpkit.course import grade


def mean_of_means(values):
    mean = values.mean()
    dist.all_reduce(mean)
    return mean / dist.get_world_size()


def summed_gradients(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)


def rank_0_decides(wish):
    flag = torch.tensor(float(wish))
    dist.broadcast(flag, 0)
    return flag.item()


def rank_0_never_hears(model):
    mine = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    theirs = mine.clone()
    dist.broadcast(theirs, 0)
    return torch.equal(mine, theirs)


def sync_every_batch(model, batches):
    for images, labels in batches:
        (F.cross_entropy(model(images), labels) / len(batches)).backward()


def reseeding_noise(seed, rank):
    return lambda images: (
        images + 0.1 * torch.from_numpy(np.random.default_rng(seed + rank).random(images.shape))
    )


def stale_epochs(dataset, rank, epochs):
    return [DataLoader(dataset, sampler=DistributedSampler(dataset))] * epochs


@pytest.mark.parametrize(
    ("exercise", "attempt", "why"),
    [
        ("global_mean", mean_of_means, "mean of the ranks' means"),
        ("global_mean", lambda values: None, "not every rank"),
        ("global_mean", lambda values: 1 / 0, "ZeroDivisionError"),
        ("average_gradients", summed_gradients, "the sum of the gradients"),
        ("Noise", reseeding_noise, "every batch gets the same noise"),
        ("anyone", rank_0_decides, "when the last rank wishes"),
        ("pass_right", lambda rank, world_size, parcel: parcel, "left neighbour"),
        ("replicas_agree", rank_0_never_hears, "every rank should answer False"),
        ("accumulate", sync_every_batch, "4 all-reduces"),
        ("Peek", lambda: lambda output: output.flatten()[:8], "picks others"),
        ("steady_sum", lambda values: values.double().sum(), "depends on the order"),
        ("steady_sum", lambda values: 0.0, "not the sum"),
        ("steady_sum", None, "TypeError"),
        ("pixel_loss", lambda coarse, labels: coarse.mean(), "no longer the original's"),
        ("epochs_of", stale_epochs, "not dealt anew"),
        ("script", "missing.py", "does not exist"),
    ],
)
def test_a_near_miss(exercise, attempt, why):
    result = grade(exercise, attempt, **({} if exercise == "script" else {"device": "cpu"}))
    assert not result.passed
    assert why in repr(result)


def test_a_script_that_only_says_it_learned_does_not_pass(tmp_path):
    script = tmp_path / "empty.py"
    script.write_text("import torch.distributed as d\nd.init_process_group('gloo')\nprint('accuracy 0.99')\n")
    result = grade("script", script)
    assert "no longer trains" in result.message
    assert "[rank 0] accuracy 0.99" in result.printed


def test_what_an_attempt_says_stays_text():
    def attempt(values):
        raise ValueError("<b id=theirs>")

    page = grade("global_mean", attempt, device="cpu")._repr_html_()
    assert "&lt;b id=theirs&gt;" in page
    assert "<b id=theirs>" not in page
