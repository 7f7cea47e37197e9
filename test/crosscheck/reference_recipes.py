"""The low-precision recipes as the docs and their papers define them, written in PyTorch.

Nothing here comes from train_gpt's code. PyTorch's dtypes do the rounding, except for E2M1, which ml_dtypes
does, and autograd does the backward pass outside the matmuls and attention. Values are held in fp32.
"""

from collections import defaultdict
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

E4M3, E5M2, E2M1 = torch.float8_e4m3fn, torch.float8_e5m2, ml_dtypes.float4_e2m1fn
LARGEST = {E4M3: 448.0, E5M2: 57344.0, E2M1: 6.0}
# NVFP4 draws these signs once, at random. Any draw is right, so the reference has to be told train_gpt's.
HADAMARD_SIGNS = torch.tensor([1.0, 1, -1, -1, -1, 1, 1, 1, -1, 1, -1, 1, -1, -1, 1, -1])


def saturating_cast(x, dtype):
    x = x.clamp(-LARGEST[dtype], LARGEST[dtype])
    if dtype is E2M1:
        return torch.from_numpy(x.numpy().astype(E2M1).astype(np.float32))
    return x.to(dtype).float()


def scale_onto(largest, amax):
    return torch.tensor(largest) / amax  # `number / tensor` would round twice, through the reciprocal


def block_amax(x, size, square):
    """Gives each element the amax of its block. A block is a piece of a row, or a square."""
    height = size if square else 1
    amax = functional.max_pool2d(x.abs()[None], (height, size), ceil_mode=True)[0]
    return amax.repeat_interleave(height, 0).repeat_interleave(size, 1)[: x.shape[0], : x.shape[1]]


def hadamard(x):
    """Rotates each whole group of 16 columns by the same orthogonal matrix."""
    matrix = torch.ones(1, 1)
    for _ in range(4):
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    whole = x.shape[1] // 16 * 16
    groups = x[:, :whole].reshape(-1, 16) * HADAMARD_SIGNS
    return torch.cat([(groups @ matrix / 4).reshape(-1, whole), x[:, whole:]], dim=1)


class Operands:
    """Decides what the matmuls of the transformer blocks read. This base class adds no quantization."""

    def cast(self, x, layer, role, matmul):
        """Returns the values that the matmul reads. None means `x` in the recipe's 16-bit dtype.

        The matmul sums along each row of `x`.
        """
        return

    def end_step(self):
        pass


class TensorScaled(Operands):
    """FP8 with one scale per tensor (arXiv 2209.05433). A history of 0 steps means current scaling."""

    def __init__(self, history, gradients=E5M2):
        self.history, self.gradients = history, gradients
        self.earlier, self.latest = defaultdict(list), {}

    def cast(self, x, layer, role, matmul):
        dtype = self.gradients if role == "grad_output" else E4M3
        self.latest[layer, role] = x.abs().max()
        scale = scale_onto(LARGEST[dtype], max(self.earlier[layer, role] or [self.latest[layer, role]]))
        return saturating_cast(x * scale, dtype) / scale

    def end_step(self):
        for site, amax in self.latest.items() if self.history else ():
            self.earlier[site] = [*self.earlier[site], amax][-self.history :]


@dataclass
class BlockScaled(Operands):
    """Each block has the smallest power of two that clips nothing (OCP MX; arXiv 2412.19437)."""

    dtype: object
    size: int
    square_weights: bool = False

    def cast(self, x, layer, role, matmul):
        amax = block_amax(x, self.size, self.square_weights and role == "weight").double()
        scale = torch.exp2(torch.log2(amax / LARGEST[self.dtype]).ceil().clamp(min=-126)).float()
        return saturating_cast(x / scale, self.dtype) * scale


@dataclass
class Nvfp4(Operands):
    """E2M1 in blocks of 16, with E4M3 block scales under an fp32 tensor scale (arXiv 2509.25149).

    Gradients round to nearest here. With `exact_gradients` they are not quantized at all, which is what
    stochastic rounding gives on average.
    """

    rotates: bool = True
    exact_gradients: bool = False

    def cast(self, x, layer, role, matmul):
        if self.rotates and matmul == "grad_weight":
            x = hadamard(x)
        if self.exact_gradients and role == "grad_output":
            return x
        tensor_scale = scale_onto(LARGEST[E2M1] * LARGEST[E4M3], x.abs().max())
        amax = block_amax(x, 16, square=role == "weight")
        block_scale = saturating_cast(amax * tensor_scale / LARGEST[E2M1], E4M3)
        factor = torch.where(block_scale > 0, tensor_scale / block_scale, 0)
        return saturating_cast(x * factor, E2M1) * block_scale / tensor_scale


class Stored(torch.autograd.Function):
    """Rounds a tensor to a dtype in the forward pass, and its gradient in the backward pass."""

    @staticmethod
    def forward(ctx, x, dtype):
        ctx.dtype = dtype
        return x.to(dtype).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.dtype).float(), None


class Matmuls(torch.autograd.Function):
    """Computes the three matmuls of a linear layer. Each casts its own two operands."""

    @staticmethod
    def forward(ctx, x, weight, cast):
        ctx.save_for_backward(x, weight)
        ctx.cast = cast
        return cast(x, "input", "forward") @ cast(weight, "weight", "forward").T

    @staticmethod
    def backward(ctx, dy):
        (x, weight), cast = ctx.saved_tensors, ctx.cast
        dx = cast(dy, "grad_output", "grad_input") @ cast(weight.T, "weight", "grad_input").T
        dweight = cast(dy.T, "grad_output", "grad_weight") @ cast(x.T, "input", "grad_weight").T
        return dx, dweight, None


class Attention(torch.autograd.Function):
    """Causal attention with FlashAttention's backward pass (arXiv 2205.14135, appendix B).

    The probabilities and the gradient of the scores are rounded, because matmuls read them.
    """

    @staticmethod
    def forward(ctx, q, k, v, dtype):
        ctx.scale, ctx.dtype = q.shape[-1] ** -0.5, dtype
        future = torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool).triu(1)
        p = (q @ k.mT * ctx.scale).masked_fill(future, -torch.inf).softmax(-1)
        out = (p.to(dtype).float() @ v).to(dtype).float()
        ctx.save_for_backward(q, k, v, p, out)
        return out

    @staticmethod
    def backward(ctx, dout):
        q, k, v, p, out = ctx.saved_tensors
        dscores = (p * (dout @ v.mT - (dout * out).sum(-1, keepdim=True))).to(ctx.dtype).float()
        dv = p.to(ctx.dtype).float().mT @ dout
        return dscores @ k * ctx.scale, dscores.mT @ q * ctx.scale, dv, None


@dataclass
class Recipe:
    """Activations and their gradients are stored in `dtype`. The head never has quantized operands."""

    operands: Operands
    dtype: torch.dtype = torch.bfloat16
    residual: torch.dtype = torch.float32
    weight_gradients: torch.dtype = torch.float32

    def linear(self, layer, x, operands):
        def cast(operand, role, matmul):
            quantized = operands.cast(operand.detach(), layer, role, matmul)
            return operand.to(self.dtype).float() if quantized is None else quantized

        weight, bias = (Stored.apply(p, self.weight_gradients) for p in (layer.weight, layer.bias))
        bias = bias + (bias.to(self.dtype).float() - bias).detach()
        return Stored.apply(Matmuls.apply(Stored.apply(x, self.dtype), weight, cast) + bias, self.dtype)

    def loss(self, model, inputs, targets):
        """Runs the parameters of a `torch_gpt.Gpt` under this recipe."""
        x = Stored.apply((model.wte(inputs) + model.wpe.weight).flatten(0, 1), self.residual)
        for block in model.h:
            qkv = self.linear(block.attn.c_attn, block.ln_1(x), self.operands)
            q, k, v = qkv.view(*inputs.shape, 3, model.shape.heads, -1).permute(2, 0, 3, 1, 4)
            mixed = Attention.apply(q, k, v, self.dtype).transpose(1, 2).reshape(x.shape)
            x = Stored.apply(x + self.linear(block.attn.c_proj, mixed, self.operands), self.residual)
            hidden = functional.gelu(self.linear(block.mlp.c_fc, block.ln_2(x), self.operands))
            x = Stored.apply(x + self.linear(block.mlp.c_proj, hidden, self.operands), self.residual)
        logits = self.linear(model.lm_head, model.ln_f(x), Operands())
        return functional.cross_entropy(logits, targets.flatten())

    def gradients(self, model, batches):
        """Returns the gradients on the last batch. The earlier ones only fill the amax histories."""
        for inputs, targets in batches:
            model.zero_grad()
            self.loss(model, inputs, targets).backward()
            self.operands.end_step()
        return {name: parameter.grad for name, parameter in model.named_parameters()}
