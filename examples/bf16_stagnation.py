"""A transformer whose weights are in bf16 learns a cipher at a small learning rate, and falls far behind.

PYTHONPATH=scripts python examples/bf16_stagnation.py && ./train_gpt inspect out/stagnation.safetensors
"""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from ampc_record import record  # added

BATCH, LENGTH, WIDTH, LETTERS = 8, 8, 64, 8

torch.manual_seed(0)
cipher = torch.randperm(LETTERS)
layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0, batch_first=True)
embed, head = nn.Embedding(LETTERS, WIDTH), nn.Linear(WIDTH, LETTERS)
model = nn.Sequential(OrderedDict(embed=embed, layer=layer, head=head))
model.bfloat16()
optimizer = torch.optim.AdamW(model.parameters(), lr=6e-5)


def loss_of(x: torch.Tensor) -> torch.Tensor:
    return cross_entropy(model(x).float().flatten(0, 1), cipher[x].flatten())


for step in range(1, 301):
    x = torch.randint(LETTERS, (BATCH, LENGTH))
    loss = loss_of(x)
    if step == 10:  # added
        record("out/stagnation.safetensors", model, lambda: loss_of(x), optimizer)  # added
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"loss {loss.item():.3g}")
