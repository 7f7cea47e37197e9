"""Real sizes on a real GPU, where many blocks run at once and the library takes its large kernels.

With TINY_SIZES in the environment, the same runs are small enough for the simulator.
"""

import os

import numpy as np
import pytest
from safetensors.numpy import load_file

TINY = "TINY_SIZES" in os.environ
VOCABULARY = 67 if TINY else 50257
GPT2 = f"--preset gpt2 --vocab-size {VOCABULARY} --data-format uint16 --eval-windows 2 --warmup 1"
SHRUNK = "--layers 1 --width 32 --heads 1 --context 8 --batch 1" if TINY else ""
# It has Qwen's vocabulary and head size, and is narrow enough for the CPU to follow.
QWEN = "--preset qwen2.5-1.5b --arch qwen3 --data-format uint16 --eval-windows 2 --warmup 1"
QWEN += " --width 384 --heads 6 --head-size 128 --mlp-width 1280"
QWEN += f" --kv-heads 1 --head-size 32 --mlp-width 32 --vocab-size {VOCABULARY}" * TINY
RECIPES = ["bf16"] if TINY else ["bf16", "fp8"]


@pytest.fixture
def text(tmp_path):
    """Token ids that follow Zipf's law, as a text's do: some come hundreds of times in a batch."""
    generator = np.random.default_rng(0)
    weights = 1 / generator.permutation(np.arange(1, VOCABULARY + 1))
    path = tmp_path / "tokens.bin"
    generator.choice(VOCABULARY, 200_000, p=weights / weights.sum()).astype("<u2").tofile(path)
    return path


def mean_gradients(run):
    """Adam's first moments."""
    tensors = load_file(run.checkpoints[-1])
    return {name: values.astype(float) for name, values in tensors.items() if ".adam_m." in name}


@pytest.mark.parametrize("model", [GPT2, QWEN], ids=["gpt2", "qwen3"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_gradient_is_as_near_to_fp32_s_as_the_cpu_s_is(train, recipe, model):
    """The two devices round the same values to the same formats, so their errors have the same size.

    A factor of two leaves room for a second rounding of every value, which gives the root of two.
    """
    flags = f"{model} --layers 2 --batch 3 --logit-rows 1280 --steps 4 {SHRUNK}"
    gpu = train(f"{flags} --device cuda --recipe {recipe}", model="")
    cpu, exact = (train(f"{flags} --device cpu --recipe {name}", model="") for name in (recipe, "fp32"))
    wanted = mean_gradients(exact)
    on_gpu, on_cpu = (
        {name: np.linalg.norm(got - wanted[name]) for name, got in mean_gradients(run).items()}
        for run in (gpu, cpu)
    )
    assert on_gpu.keys() == wanted.keys() and len(wanted) >= (16 if model == GPT2 else 13)
    assert {
        name: error / on_cpu[name] for name, error in on_gpu.items() if not error <= 2 * on_cpu[name]
    } == {}

    # A loss is a mean of logits below 16, so it is within half a gap of their format, which is bf16.
    losses = ([*run.column("loss"), run.log[-1]["val_loss"]] for run in (gpu, cpu))
    assert next(losses) == pytest.approx(next(losses), abs=2**-5)


@pytest.mark.parametrize("recipe", RECIPES)
def test_124m_has_the_same_bits_again_and_when_every_step_counts(train, recipe):
    """Of the uncounted steps, 11 runs as it is, 12 is captured and 13 is replayed.

    At this batch, the GELU kernels take their tall tiles on up to 160 multiprocessors.
    """
    flags = f"{GPT2} --device cuda --recipe {recipe} --batch 10 --steps 13 --checkpoint-every 0 {SHRUNK}"
    first, second, counting = (train(flags, "--count-every", every, model="") for every in (100, 100, 1))
    assert not any(first.column("skipped"))
    assert TINY or first.log[-1]["loss"] < first.log[0]["loss"] - 0.5
    assert first.column("loss") == second.column("loss") == counting.column("loss")
    # As one flag, since a difference between 500 MB would take minutes to print.
    same_weights = first.weights == second.weights == counting.weights
    assert same_weights
