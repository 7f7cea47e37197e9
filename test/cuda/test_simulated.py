"""What only a simulated GPU can show: other chips, failures, and which calls a step makes."""

import os
import random
import re
import subprocess

import pytest
from test_device import ODD, QUICK, ROUND, TOLERANCES, assert_follows

from program import MPI_ENVIRONMENT, MPIRUN, PROGRAM


def machine(**settings):
    return os.environ | {f"SIMULATED_{name.upper()}": str(value) for name, value in settings.items()}


def calls(train, flags, **settings):
    result = train(f"--device cuda {QUICK} {flags}", model=ROUND, env=machine(report=1, **settings))
    return {name: int(count) for name, count in re.findall(r"simulator: (\w+) (\d+)", result.stderr)}


@pytest.mark.parametrize(
    ("sm", "recipe", "model", "notice"),
    [
        (75, "bf16", ROUND, "bf16 and fp8 are emulated"),
        (75, "fp8", ODD, "bf16 and fp8 are emulated"),
        (80, "fp8", ROUND, "; fp8 is emulated"),
    ],
)
def test_an_older_gpu_emulates_and_says_so(train, sm, recipe, model, notice):
    flags = f"--recipe {recipe} --steps 3 {QUICK}"
    gpu = train(flags, model=model, env=machine(sm=sm))
    assert notice in gpu.stderr
    assert_follows(gpu, train(f"{flags} --device cpu", model=model), TOLERANCES[recipe])


def test_the_order_of_blocks_warps_and_lanes_changes_no_bit(train):
    flags = f"--device cuda --recipe fp8 --steps 3 {QUICK}"
    assert train(flags, model=ROUND).outcome == train(flags, model=ROUND, env=machine(reverse=1)).outcome


def test_a_later_step_is_one_graph_and_two_copies(train):
    shorter, longer = (calls(train, f"--recipe fp8 --eval-every 0 --steps {steps}") for steps in (12, 15))
    per_step = {name: (longer[name] - shorter[name]) / 3 for name in longer if longer[name] != shorter[name]}
    assert per_step == {
        "cudaGraphLaunch": 1,
        "cudaMemcpyAsync": 2,
        "cudaEventRecord": 2,
        "cudaEventSynchronize": 2,
    }


def test_without_a_gpu_auto_takes_the_cpu_and_both_say_why(train):
    old = train(env=machine(sm=70) | {"CUDA_VISIBLE_DEVICES": "0"})
    assert old.json("run.json")["about"]["device"] == "cpu"
    assert re.match(r"warning --device auto takes the CPU: no usable GPU: .* sm_70", old.stderr)
    assert "GPU" not in train(env=machine(gpus=0) | {"CUDA_VISIBLE_DEVICES": ""}).stderr
    assert "no usable GPU" in train("--device cuda", status=1, env=machine(gpus=0)).stderr
    assert "sm_70" in train("--device cuda", status=1, env=machine(sm=70)).stderr


def test_out_of_memory_names_the_need_and_the_flag(train):
    stderr = train("--device cuda", status=1, env=machine(memory=1000)).stderr
    assert re.search(r"out of memory: the run needs \d{8} bytes .* --grad-accum", stderr)
    stderr = train("--device cuda --batch 1000000", status=2).stderr
    assert re.search(r"needs \d+ bytes .* --device cuda has 3.00 GiB; raise --grad-accum", stderr)


def test_any_call_that_fails_ends_the_run_with_its_name(train):
    flags = "--recipe bf16 --steps 2 --eval-every 0"
    total = sum(calls(train, flags).values()) - 2  # the last two are clean-up, after the run is saved
    for number in [*range(1, 16), *random.Random(0).sample(range(16, total), 8), total]:
        failed = train(f"--device cuda {QUICK} {flags}", model=ROUND, status=1, env=machine(failure=number))
        assert re.search(r"train_gpt: (the GPU failed at [^:]+|no usable GPU): ", failed.stderr), number


def test_ranks_need_a_gpu_each(train):
    one = machine(gpus=1) | {"CUDA_VISIBLE_DEVICES": "0"}
    assert "rank 1: no usable GPU" in train("--device cuda", ranks=2, status=1, env=one).stderr
    auto = train("--steps 1", ranks=2, env=one)
    assert auto.json("run.json")["about"]["device"] == "cpu"
    assert auto.stderr.count("takes the CPU: rank 1: no usable GPU") == 1


@pytest.mark.parametrize("share", [0.02, 0.3, 0.6])
def test_a_failure_on_one_gpu_ends_all_ranks(train, text, tmp_path, share):
    flags = f"--device cuda --steps 4 {QUICK} {ROUND}"
    both = train(flags, ranks=2, env=machine(gpus=2, report=1)).stderr
    counts = {}
    for name, count in re.findall(r"simulator: (\w+) (\d+)", both):
        counts.setdefault(name, []).append(int(count))
    total = sum(min(each) for each in counts.values() if len(each) == 2)  # rank 1 makes at least so many
    command = [PROGRAM, "--data", text, "--out", tmp_path / "run", *flags.split()]
    failing = ["env", f"SIMULATED_FAILURE={int(share * total)}", *command]
    job = subprocess.run(
        [*MPIRUN, "-np", "1", *command, ":", "-np", "1", *failing],
        env=machine(gpus=2) | MPI_ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert job.returncode == 1 and "rank 1: the GPU failed at" in job.stderr


@pytest.mark.parametrize(
    ("recipe", "sm", "native"),
    [
        ("fp8_block", 90, True),
        ("fp8_block", 100, False),
        ("mxfp8", 90, False),
        ("mxfp8", 100, True),
        ("nvfp4", 120, True),
    ],
)
def test_blocks_are_multiplied_as_codes_where_the_gpu_can_and_the_run_says_which(train, recipe, sm, native):
    flags = f"--recipe {recipe} --steps 1 {QUICK}"
    gpu = train(flags, model=ROUND, env=machine(sm=sm, report=1))
    assert ("its matmuls are native" in gpu.stderr) == ("cublasLtMatmul_on_fp8" in gpu.stderr) == native
    assert_follows(gpu, train(f"{flags} --device cpu", model=ROUND), TOLERANCES["bf16"])
