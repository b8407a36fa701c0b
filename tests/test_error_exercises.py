"""Lesson 06a's exercises take right answers in other styles, and refuse plausible wrong ones."""

import pytest
import torch
import torch.distributed as dist

from ddpkit.course import grade


def zero_with_a_graph(losses, has_label):
    return losses[has_label].mean() if has_label.any() else losses.sum() * 0


def new_zero(losses, has_label):
    return losses[has_label].mean() if has_label.any() else torch.zeros((), requires_grad=True)


def send_the_text(path, build):
    box = [build() if dist.get_rank() == 0 else None]
    if dist.get_rank() == 0:
        path.write_text(box[0])
    dist.broadcast_object_list(box)
    return box[0]


def last_rank_writes(path, build):
    if dist.get_rank() == dist.get_world_size() - 1:
        path.write_text(build())
    dist.all_reduce(torch.zeros(1))
    return path.read_text()


def barrier_too_early(path, build):
    dist.barrier()
    if dist.get_rank() == 0:
        path.write_text(build())
    return path.read_text()


def barrier_in_the_branch(path, build):
    if dist.get_rank() == 0:
        path.write_text(build())
        dist.barrier()
    return "zero one two"


@pytest.mark.parametrize(
    ("exercise", "attempt"),
    [
        ("labelled_mean", zero_with_a_graph),
        ("labelled_mean", lambda losses, has: (losses * has).sum() / (has.sum() + 1e-8)),
        ("labelled_mean", lambda losses, has: torch.where(has, losses, 0).sum() / max(int(has.sum()), 1)),
        ("vocabulary", send_the_text),
        ("vocabulary", last_rank_writes),
    ],
)
def test_a_right_answer_passes(exercise, attempt):
    result = grade(exercise, attempt, device="cpu")
    assert result.passed, result


@pytest.mark.parametrize(
    ("exercise", "attempt", "why"),
    [
        ("labelled_mean", new_zero, "no gradient reaches"),
        (
            "labelled_mean",
            lambda losses, has: ((losses * has).sum() / has.sum()).nan_to_num(),
            "its gradient",
        ),
        ("labelled_mean", lambda losses, has: (losses * has).mean(), "should be 2"),
        ("vocabulary", barrier_too_early, "no collective in between"),
        ("vocabulary", barrier_in_the_branch, "waits in barrier"),
        ("vocabulary", lambda path, build: build(), "built 2 times"),
    ],
)
def test_a_wrong_answer_is_told_why(exercise, attempt, why):
    result = grade(exercise, attempt, device="cpu")
    assert not result.passed
    assert why in result.message
