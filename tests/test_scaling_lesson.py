"""The exercises of lesson 06c take right answers in any style, and say what is amiss with near misses."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from ddpkit.course import grade


def weighted(style):
    def attempt(logits, labels, class_weights):
        own = class_weights[labels].sum()
        total = torch.tensor(float(len(labels))) if style == "by the count" else own.clone()
        dist.all_reduce(total)
        summed = (F.cross_entropy(logits, labels, reduction="none") * class_weights[labels]).sum()
        mean = F.cross_entropy(logits, labels, class_weights)
        world_size = dist.get_world_size()
        if style == "reweighting the mean":
            return mean * own / total * world_size
        if style == "the mean, times the ranks":
            return mean * world_size
        return summed / total if style == "forgetting DDP's mean" else summed / (total / world_size)

    return attempt


@pytest.mark.parametrize(
    ("style", "verdict"),
    [
        ("by the mean weight", "passed"),
        ("reweighting the mean", "passed"),
        ("forgetting DDP's mean", "not yet: the direction is right, but the gradient is 1/2 times"),
        ("by the count", "not yet: the direction is right"),
        ("the mean, times the ranks", "not yet: the gradient points in another direction"),
    ],
)
def test_weighted_loss(style, verdict):
    assert repr(grade("weighted_loss", weighted(style))).startswith(verdict)


def accumulating(style):
    def attempt(model, passes):
        count = sum((labels >= 0).sum() for _, labels in passes)
        if style != "own count":
            dist.all_reduce(count)
        scale = dist.get_world_size() / count
        if style == "one large pass":
            passes = [tuple(map(torch.cat, zip(*passes)))]
        for inputs, labels in passes:
            with model.no_sync() if style == "never averaging" else contextlib.nullcontext():
                summed = F.cross_entropy(model(inputs), labels, reduction="sum")
                (summed if style == "scaling afterwards" else summed * scale).backward()
        for parameter in model.parameters():
            if style == "scaling afterwards":
                parameter.grad *= scale
            if style == "dividing by the passes too":
                parameter.grad /= len(passes)

    return attempt


@pytest.mark.parametrize(
    ("style", "verdict"),
    [
        ("one large pass", "passed"),
        ("scaling afterwards", "passed"),
        ("own count", "not yet: the gradient points in another direction"),
        ("never averaging", "not yet: the ranks end with different gradients"),
        ("dividing by the passes too", "not yet: the direction is right, but the gradient is 1/3 times"),
    ],
)
def test_mean_over_passes(style, verdict):
    assert repr(grade("mean_over_passes", accumulating(style))).startswith(verdict)
