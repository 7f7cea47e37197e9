"""Whole runs of a simulated cluster on the CUDA back end, simulated or real, beside the CPU's."""

import pytest
from test_device import QUICK, TOLERANCES, assert_follows

MODEL = "--layers 2 --width 32 --heads 2 --context 8 --batch 2"
LAYOUT = "--data-parallel 2 --tensor-parallel 2 --pipeline-parallel 2"


@pytest.mark.parametrize(
    ("flags", "messages", "tolerance"),
    [
        ("--recipe fp32 --all-reduce ring", "fp32", "fp32"),
        ("--recipe bf16 --arch qwen2 --mlp-width 22 --recompute", "bf16", "bf16"),
        ("--recipe fp8 --all-reduce ring", "e4m3", "fp8"),
        ("--recipe fp8_block --arch llama", "fp16", "fp8"),
    ],
)
def test_it_follows_the_cpu(train, flags, messages, tolerance):
    """The third step replays a graph."""
    formats = " ".join(f"--{kind}-format {messages}" for kind in ("reduce", "tensor", "pipeline"))
    flags = f"{flags} {LAYOUT} {formats} --steps 4 --trace-every 4 {QUICK}"
    gpu, cpu = (train(flags, "--device", device, model=MODEL) for device in ("cuda", "cpu"))
    assert_follows(gpu, cpu, TOLERANCES[tolerance])
    for name in ("h.0.mlp.c_proj.partial", "lm_head.grad_partial", "model.grad_parameters"):
        name = name.replace("c_proj", "down_proj") if "--arch" in flags else name
        ours, theirs = gpu.trace[1][name], cpu.trace[1][name]
        assert ours["format"] == messages
        assert ours["rms"] == pytest.approx(theirs["rms"], rel=0.05)
