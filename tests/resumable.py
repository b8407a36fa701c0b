"""A job that resumes perfectly, unless it is told to forget something."""

import copy
import os
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ddpkit


def train(rank, world_size, forget=(), resume=True, epochs=3, samples=32, every=1, path="last.pt"):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(samples * world_size, 4), torch.randn(samples * world_size, 2))
    net = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 2))
    average = copy.deepcopy(net)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)
    scaler = torch.amp.GradScaler("cpu", init_scale=3.0, growth_factor=1.7, growth_interval=3)
    parts = {"average": average, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=8, sampler=sampler)
    torch.manual_seed(1 + rank)
    noise = np.random.default_rng(rank)
    random.seed(rank)
    first_epoch = steps = 0
    if resume and os.path.exists(path):
        saved = torch.load(path, weights_only=False)
        weights = {name: saved["net"][name] for name, _ in net.named_parameters() if "weights" not in forget}
        buffers = {name: saved["net"][name] for name, _ in net.named_buffers() if "buffers" not in forget}
        net.load_state_dict(weights | buffers, strict=False)
        for name in parts.keys() - set(forget):
            parts[name].load_state_dict(saved[name])
        own = saved["generators"][0 if "own generators" in forget else rank]
        torch.set_rng_state(own["torch"])
        if "noise" not in forget:
            noise.bit_generator.state = own["noise"]
        first_epoch = saved["epoch"] + (0 if "next epoch" in forget else 1)
        steps = 0 if "steps" in forget else saved["steps"]
        if "a key" in forget:
            saved["no such key"]
    model = DDP(net)
    for epoch in range(first_epoch, epochs):
        sampler.set_epoch(epoch)
        for x, y in loader:
            loss = (model(x + float(noise.normal())) - y).square().mean() * (1 + 0.01 * steps)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            steps += 1
            with torch.no_grad():
                for slow, fast in zip(average.parameters(), net.parameters()):
                    slow.lerp_(fast, 0.1)
            ddpkit.log(loss=loss)
        random.random()  # never restored, and of no account
        generators = [None] * world_size
        dist.all_gather_object(
            generators, {"torch": torch.get_rng_state(), "noise": noise.bit_generator.state}
        )
        if rank == 0 and (epoch + 1) % every == 0:
            saved = {name: part.state_dict() for name, part in {"net": net, **parts}.items()}
            torch.save({**saved, "generators": generators, "epoch": epoch, "steps": steps}, path)
