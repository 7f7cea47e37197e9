"""The NCCL path, on as many GPUs as the variable GPUS says, simulated or real."""

import os

import pytest
from test_device import QUICK, ROUND, TOLERANCES, assert_follows, assert_same_state

from program import resume

GPUS = min(4, int(os.environ.get("GPUS", "1")))
MODEL = f"{ROUND} --batch {GPUS + 1}"


@pytest.mark.parametrize(
    ("recipe", "wire", "reverse"),
    [
        ("fp32", "", 0),
        ("fp32", "--zero-stage 1", 1),
        ("fp16_scaler", "--reduce-format bf16", 1),
        ("bf16", "--zero-stage 1 --reduce-format bf16 --gather-format bf16", 0),
        ("fp8", "--zero-stage 1 --gather-format e4m3", 0),
        ("fp8_current", "", 1),
    ],
)
def test_gpu_ranks_follow_cpu_ranks(train, recipe, wire, reverse):
    flags = f"--recipe {recipe} {wire} --steps 5 --inject overflow@3/{GPUS - 1} --threads 1 {QUICK} --device"
    environment = os.environ | {"SIMULATED_REVERSE": str(reverse)}
    gpu, cpu = (train(flags, device, model=MODEL, ranks=GPUS, env=environment) for device in ("cuda", "cpu"))
    assert_follows(gpu, cpu, TOLERANCES[recipe.removesuffix("_current")])
    assert gpu.column("inf_count") == [0, 0, 1, 0, 0]


def test_a_snapshot_of_shards_is_the_file_that_is_streamed(train):
    flags = f"--device cuda --zero-stage 1 --recipe bf16_adam8 --checkpoint-every 1 --eval-every 0 {QUICK}"
    behind, streamed = (train(f"{flags} --steps {steps}", model=MODEL, ranks=GPUS) for steps in (2, 1))
    assert_same_state(behind.checkpoints[0], streamed.checkpoints[0])


def test_sharded_gpus_rewind_and_resume_bit_for_bit(train):
    flags = f"--device cuda --zero-stage 1 --rewind-on-spike --checkpoint-every 2 --inject spike@5 {QUICK}"
    whole, part = (
        train(f"{flags} --eval-every 0 --steps {steps}", model=MODEL, ranks=GPUS) for steps in (7, 4)
    )
    assert len(whole.events("rewind")) == 1
    assert resume(part, "--steps 7", ranks=GPUS).outcome == whole.outcome
