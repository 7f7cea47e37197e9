"""An MLP learns to denoise signals of a fraction of a millivolt under fp16 autocast, and hardly improves.

PYTHONPATH=scripts python examples/fp16_underflow.py && ./train_gpt inspect out/underflow.safetensors
"""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn.functional import mse_loss

from ampc_record import record  # added

BATCH, SAMPLES, VOLTS = 128, 256, 1e-4

torch.manual_seed(0)
waves = torch.sin(torch.arange(1, 9)[:, None] * torch.linspace(0, 6.28, SAMPLES))  # [8, SAMPLES]
model = nn.Sequential(OrderedDict(hidden=nn.Linear(SAMPLES, 32), act=nn.GELU(), head=nn.Linear(32, SAMPLES)))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, eps=1e-20)  # The loss is in volts squared.


def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return mse_loss(model(x).float() * VOLTS, y)


for step in range(1, 151):
    y = torch.randn(BATCH, len(waves)) @ waves * VOLTS
    x = y / VOLTS + torch.randn(BATCH, SAMPLES)
    with torch.autocast("cpu", torch.float16):
        loss = loss_of(x, y)
        if step == 10:  # added
            record("out/underflow.safetensors", model, lambda: loss_of(x, y), optimizer)  # added
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"loss {loss.item():.3g}")
