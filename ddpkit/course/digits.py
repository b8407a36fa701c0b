"""The course's one data set: 1,797 handwritten digits of 8 x 8 pixels. data/README.md gives the credit."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from ..notebook.files import DATA

TRAINING_IMAGES = 1440  # divides evenly among 2, 3, 4, 5, 6 or 8 ranks


def load_digits(device: torch.device | str = "cpu") -> tuple[TensorDataset, TensorDataset]:
    """Training and held-back sets of (image, label), with images of shape (1, 8, 8) from 0 to 1.

    The split draws no random number: the lessons on seeding must see only their own draws.
    """
    table = torch.from_numpy(np.loadtxt(DATA / "digits.csv.gz", delimiter=",", dtype=np.int64)).to(device)
    images, labels = table[:, :64].reshape(-1, 1, 8, 8) / 16, table[:, 64]
    held_back = torch.zeros(len(table), dtype=torch.bool)
    held_back[torch.arange(4, len(table), 5)[: len(table) - TRAINING_IMAGES]] = True
    return (
        TensorDataset(images[~held_back], labels[~held_back]),
        TensorDataset(images[held_back], labels[held_back]),
    )


def accuracy(model: nn.Module, digits: TensorDataset) -> float:
    """The share of the digits that the model gets right, in evaluation mode."""
    device, was_training = next(model.parameters()).device, model.training
    images, labels = (tensor.to(device) for tensor in digits.tensors)
    with torch.no_grad():
        right = model.eval()(images).argmax(1) == labels
    model.train(was_training)
    return float(right.float().mean())
