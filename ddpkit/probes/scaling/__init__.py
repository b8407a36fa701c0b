"""What --scale does inside a rank. Like shortening.py, this changes the job, so only an experiment uses it.

The ranks run a few steps, and put on a shelf what they were fed, their weights and their gradients. Then the
script runs as a single rank, which is handed those samples and weights, and compares its gradients.

    ranks                                      the single rank
    batches.py, feeds.py   what is fed    ──▶  joining.py   is fed all of it
    weights.py             rank 0's       ──▶               starts each step from them
    layers.py              a few layers'  ──▶               proves that it was fed the same
    gradients.py           the average    ──▶               compares

`settings.scale` holds:

steps     how many optimizer steps to take
out       the folder to write to
ranks     for the single rank: the ranks' folder; without it, this run is the ranks'
count     for the single rank: how many ranks there were
in_turn   it gets the ranks' batches one after another, and not joined into one
own_batch it keeps the batches that it makes itself
against   it rounds differently on purpose, and compares with the single rank that wrote to this folder
epsilon   with `against`: the size of one rounding

Importing this package does not import torch.
"""


def install() -> None:
    from . import alone, batches, gradients, layers, shelf, steadying

    for part in (steadying, batches, layers, gradients):
        part.install()
    if shelf.is_single():
        alone.install()
