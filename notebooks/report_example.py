"""A healthy DDP job on the digits, which report.ipynb checks when it is given no script.

torchrun --nproc-per-node 2 report_example.py [--epochs N] [--lr RATE]
"""

import argparse

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ddpkit
from ddpkit.notebook.files import DATA


def train(epochs: int, lr: float) -> None:
    torch.manual_seed(0)
    table = torch.from_numpy(np.loadtxt(DATA / "digits.csv.gz", delimiter=",", dtype=np.float32))
    digits = TensorDataset(table[:, :64] / 16, table[:, 64].long())
    sampler = DistributedSampler(digits, seed=0)
    loader = DataLoader(digits, batch_size=64, sampler=sampler)
    model = DDP(nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)))
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            ddpkit.log(loss=loss)  # optional: it gives the report a curve with a point for each step


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=0.2)
    options = parser.parse_args()
    dist.init_process_group("gloo")
    train(options.epochs, options.lr)
    dist.destroy_process_group()
