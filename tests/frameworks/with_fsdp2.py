import sys

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

fault = sys.argv[1]
mesh = dist.init_device_mesh("cpu", (2,))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 4))
for part in (*model, model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.Adam(model.parameters())
data = torch.randn(32, 4)
for batch in DataLoader(data, 4, sampler=DistributedSampler(data)):
    noise = np.random.rand() if fault == "unseeded" else 0  # unseeded
    model(batch + noise).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
if fault != "hang" or dist.get_rank() == 0:
    model[0].weight.full_tensor()  # hang
dist.barrier()
