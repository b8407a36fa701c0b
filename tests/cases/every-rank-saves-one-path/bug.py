import copy
import os

import torch
import torch.distributed as dist
import torch.nn as nn
from torch.utils.data import DataLoader, DistributedSampler

OUTPUT_DIR = "output"


def train_one_epoch(student, teacher, loader, optimizer):
    for x in loader:
        with torch.no_grad():
            target = (teacher(x) / 0.5).softmax(dim=1)
        loss = nn.functional.cross_entropy(student(x * (torch.rand_like(x) > 0.3)), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            for s, t in zip(student.parameters(), teacher.parameters()):
                t.lerp_(s, 0.05)
    return loss.item()


def main():
    dist.init_process_group("gloo")
    os.makedirs(OUTPUT_DIR, exist_ok=True)
    torch.manual_seed(0)
    patches = torch.randn(192, 24)
    backbone = nn.Sequential(nn.Linear(24, 64), nn.GELU(), nn.Linear(64, 10))
    teacher = copy.deepcopy(backbone).requires_grad_(False)
    student = nn.parallel.DistributedDataParallel(backbone)
    torch.manual_seed(50 + dist.get_rank())
    loader = DataLoader(patches, batch_size=16, sampler=DistributedSampler(patches))
    optimizer = torch.optim.AdamW(student.parameters(), lr=2e-3)
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        loss = train_one_epoch(student, teacher, loader, optimizer)
        state = {
            "student": backbone.state_dict(),
            "teacher": teacher.state_dict(),
            "epoch": epoch,
            "loss": loss,
        }
        torch.save(state, os.path.join(OUTPUT_DIR, "checkpoint.pth"))
        if dist.get_rank() == 0:
            print(f"epoch {epoch} loss {loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
