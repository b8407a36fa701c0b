"""Jobs for --scale, in many styles. Each is healthy unless it is given a `flaw`."""

import contextlib

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

STEPS = 4


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.ReLU(), nn.Linear(16, 3))


def table(rows=192):
    torch.manual_seed(0)
    return torch.randn(rows, 8), torch.randint(3, (rows,))


def update(loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def classifier(rank, world_size, flaw="", batch="per rank", loss_is="mean", workers=0):
    """With dropout, BatchNorm, clipping, unseeded weights, and a learning rate that grows with the ranks."""
    data = TensorDataset(*table())
    size = 8 if batch == "per rank" else 24 // world_size
    loader = DataLoader(data, size, sampler=DistributedSampler(data), num_workers=workers)
    torch.seed()
    model = DDP(mlp(nn.BatchNorm1d(16), nn.Dropout(0.3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * world_size)
    for x, y in loader:
        if loss_is == "mean":
            loss = F.cross_entropy(model(x), y)
        else:
            loss = F.cross_entropy(model(x), y, reduction="sum")
        if loss_is == "sum over the setting":
            loss = loss / size
        if loss_is == "sum over the batch":
            loss = loss / (len(y) * world_size)
        if flaw == "twice":
            loss = loss / world_size
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()


def by_hand(rank, world_size, flaw=""):
    """No DDP and no DataLoader."""
    inputs, labels = table()
    inputs, labels = inputs[rank::world_size], labels[rank::world_size]
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for start in range(0, 8 * STEPS, 8):
        x, y = inputs[start : start + 8], labels[start : start + 8]
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if flaw == "clips first":
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            if flaw != "never divides":
                parameter.grad /= world_size
        optimizer.step()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)
        self.rnn = nn.GRU(8, 8, num_layers=2, dropout=0.2, batch_first=True)

    def forward(self, ids):
        return self.head(self.rnn(self.embed(ids))[0])


def padded(sentences):
    return {
        "ids": pad_sequence(sentences, batch_first=True),
        "labels": pad_sequence([(one + 1) % 20 for one in sentences], batch_first=True, padding_value=-100),
    }


def tokens(rank, world_size, flaw="", loader=True, dtype=None):
    """Each rank pads to its own longest sentence."""
    torch.manual_seed(0)
    sentences = [torch.randint(1, 20, (int(length),)) for length in torch.randint(2, 30, (96,))]
    if loader:
        batches = DataLoader(sentences, 4, sampler=DistributedSampler(sentences), collate_fn=padded)
    else:
        mine = sentences[rank::world_size]
        batches = (padded(mine[start : start + 4]) for start in range(0, 4 * STEPS, 4))
    model = DDP(Tagger())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16)
    for batch in batches:
        count = (batch["labels"] != -100).sum()
        dist.all_reduce(count)
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            logits = model(ids=batch["ids"]).transpose(1, 2)
            if flaw == "own count":
                loss = F.cross_entropy(logits, batch["labels"])
            else:
                loss = F.cross_entropy(logits, batch["labels"], reduction="sum") * world_size / count.item()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def masking_by_vmap(rank, world_size):
    """As transformers makes its attention masks. Nothing shows that they come from the batch."""
    torch.manual_seed(0)
    sentences = [torch.randint(1, 20, (int(length),)) for length in torch.randint(2, 30, (96,))]
    model = DDP(nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(sentences, 4, sampler=DistributedSampler(sentences), collate_fn=padded):
        mask = torch.vmap(lambda labels: (labels[:, None] >= 0) & (labels >= 0))(batch["labels"])
        logits = mask.tril().float() @ model(batch["ids"])
        update(F.cross_entropy(logits.transpose(1, 2), batch["labels"]), optimizer)


def gathering_counts(rank, world_size):
    """As the Hugging Face Trainer counts. With two samples a rank, the counts look like a batch."""
    data = TensorDataset(*table())
    model = DDP(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in DataLoader(data, 2, sampler=DistributedSampler(data)):
        counts = torch.empty(world_size, dtype=torch.long)
        dist.all_gather_into_tensor(counts, (y >= 0).sum()[None])
        update(F.cross_entropy(model(x), y, reduction="sum") * world_size / counts.view(-1).sum(), optimizer)


def accumulating(rank, world_size, flaw="", keeps_global_batch=True):
    """It draws its batches from one long text, one pass ahead."""
    text = np.random.default_rng(0).integers(20, size=2000)
    torch.manual_seed(rank)

    def get_batch():
        starts = torch.randint(len(text) - 5, (4,))
        x = torch.stack([torch.from_numpy(text[start : start + 4]) for start in starts])
        y = torch.stack([torch.from_numpy(text[start + 1 : start + 5]) for start in starts])
        return x, y

    model = DDP(Tagger())
    optimizer = torch.optim.AdamW(model.parameters())
    passes = 6 // world_size if keeps_global_batch else 2
    x, y = get_batch()
    for _ in range(STEPS):
        for number in range(1, passes + 1):
            with model.no_sync() if number < passes else contextlib.nullcontext():
                loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
                x, y = get_batch()
                (loss / (6 if flaw == "all ranks' passes" else passes)).backward()
        optimizer.step()
        optimizer.zero_grad()


def contrastive(rank, world_size, flaw=""):
    torch.manual_seed(rank)
    model = DDP(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(STEPS):
        x = torch.randn(6, 8)
        queries, keys = model(x), model(x + 0.1 * torch.randn_like(x))
        if flaw == "plain gather":
            gathered = [torch.empty_like(keys) for _ in range(world_size)]
            dist.all_gather(gathered, keys.detach())
            gathered[rank] = keys
        else:
            gathered = differentiable.all_gather(keys)
        targets = torch.arange(len(x)) + rank * len(x)
        update(F.cross_entropy(queries @ torch.cat(gathered).T, targets), optimizer)


def adversarial(rank, world_size, flaw=""):
    real, _ = table()
    maker, judge = DDP(nn.Linear(4, 8)), DDP(mlp(nn.BatchNorm1d(16)), broadcast_buffers=False)
    making, judging = (torch.optim.Adam(net.parameters()) for net in (maker, judge))
    torch.manual_seed(rank + 1)
    for x in real.split(8)[rank::world_size][:STEPS]:
        fake = maker(torch.randn(8, 4))
        update(F.softplus(judge(fake.detach())).mean() + F.softplus(-judge(x)).mean(), judging)
        loss = F.softplus(-judge(fake)).mean()
        update(loss * world_size if flaw == "one of two" else loss, making)


def mixing(rank, world_size, how):
    """Healthy, but what it does to a batch cannot be handed to one rank."""
    data = TensorDataset(*table())
    model = DDP(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    draws = np.random.default_rng(rank)
    for x, y in DataLoader(data, 8, sampler=DistributedSampler(data)):
        if how == "own statistics":
            x = x - x.mean(0)
        if how == "numpy's draws":
            x = x * draws.uniform(0.5, 1.5)
        if how == "a fixed size":
            x = x.view(8, 8)
        update(F.cross_entropy(model(x), y), optimizer)
