"""Runs `train_gpt matmul` on PyTorch's tensors."""

import torch
from safetensors.torch import load_file, save_file

from program import answer


def our_product(folder, flags, **matrices):
    """Returns c + a @ b.T. `flags` is split at spaces."""
    operands, result = folder / "operands.safetensors", folder / "d.safetensors"
    save_file({name: matrix.float().contiguous() for name, matrix in matrices.items()}, operands)
    answer("matmul", operands, "--out", result, "--overwrite", *flags.split())
    return load_file(result)["d"].clone()


def assert_same_bits(ours, theirs):
    """Any NaN equals any other."""
    differ = (ours.view(torch.int32) != theirs.view(torch.int32)) & ~(ours.isnan() & theirs.isnan())
    assert not differ.any(), (ours[differ][:8].tolist(), theirs[differ][:8].tolist())
