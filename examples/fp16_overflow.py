"""A transformer classifies raw sensor readings under fp16 autocast, and its loss is NaN.

PYTHONPATH=scripts python examples/fp16_overflow.py && ./train_gpt inspect out/overflow.safetensors
"""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn.functional import cross_entropy, silu

from ampc_record import record  # added

BATCH, LENGTH, SENSORS, WIDTH, CLASSES = 32, 8, 16, 32, 4


class GatedEmbedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(SENSORS, WIDTH), nn.Linear(SENSORS, WIDTH)
        self.down, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(self.down(silu(self.gate(x)) * self.up(x)))


torch.manual_seed(0)
patterns = torch.randn(CLASSES, 1, SENSORS)
layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, batch_first=True)
head = nn.Sequential(nn.Flatten(), nn.Linear(LENGTH * WIDTH, CLASSES))
model = nn.Sequential(OrderedDict(embed=GatedEmbedding(), layer=layer, head=head))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for step in range(1, 61):
    y = torch.randint(CLASSES, (BATCH,))
    x = 200 * (patterns[y] + torch.randn(BATCH, LENGTH, SENSORS))
    with torch.autocast("cpu", torch.float16):
        loss = cross_entropy(model(x), y)
        if step == 1:  # added
            record("out/overflow.safetensors", model, lambda: cross_entropy(model(x), y), optimizer)  # added
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"loss {loss.item():.3g}")
