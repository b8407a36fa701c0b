import sys

import lightning
import numpy as np
import torch
from torch.utils.data import DataLoader

fault = sys.argv[1]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))

    def training_step(self, batch, index):
        if fault == "hang" and index == 2 and self.global_rank == 1:
            self.all_gather(batch)  # hang
        noise = np.random.rand() if fault == "unseeded" else 0  # unseeded
        return self.layers(batch + noise).square().mean()

    def validation_step(self, batch, index):
        self.log("loss", self.layers(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


torch.manual_seed(0)
train, validation = DataLoader(torch.randn(65, 4), 6, shuffle=True), DataLoader(torch.randn(16, 4), 4)
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False, enable_checkpointing=False
)
trainer.fit(Model(), train, validation)
