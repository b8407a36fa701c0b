import sys

import numpy as np
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

fault = sys.argv[1]
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
loader = DataLoader(torch.randn(67, 4), 8, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
for _ in range(2):
    for batch in loader:
        with accelerator.accumulate(model):
            noise = np.random.rand() if fault == "unseeded" else 0  # unseeded
            accelerator.backward(model(batch + noise).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    if fault != "hang" or accelerator.is_main_process:
        accelerator.gather(batch)  # hang
