"""Whole runs of Llama and Qwen on the CUDA back end, simulated or real, beside the CPU's."""

import pytest
from fingerprint import Fingerprint, differences
from test_device import QUICK, TOLERANCES, assert_follows

from program import answer

# The first has the sizes of the fast kernels, and heads that are together wider than the model.
SIZES = {
    "round": "--layers 1 --width 32 --heads 2 --kv-heads 1 --head-size 32 --mlp-width 48 --context 16 "
    "--batch 2",
    "odd": "--layers 2 --width 20 --heads 4 --kv-heads 2 --head-size 6 --mlp-width 27 --context 7 --batch 3 "
    "--grad-accum 2 --vocab-size 37",
}


def model_of(arch, sizes):
    return f"--arch {arch} {SIZES[sizes]}"


@pytest.mark.parametrize(
    ("arch", "recipe", "sizes"),
    [
        *((arch, recipe, "round") for arch in ("llama", "qwen2", "qwen3") for recipe in ("bf16", "fp8")),
        ("llama", "fp16_scaler", "round"),
        ("qwen2", "fp32", "odd"),
        ("qwen3", "fp32", "odd"),
    ],
)
def test_it_follows_the_cpu(train, arch, recipe, sizes):
    """Only the steps after the tenth count nothing, and so take the fast paths."""
    flags = f"--recipe {recipe} --steps {13 if sizes == 'round' else 4} --warmup 3 --eval-every 7 {QUICK}"
    gpu, cpu = (train(flags, "--device", device, model=model_of(arch, sizes)) for device in ("cuda", "cpu"))
    assert_follows(gpu, cpu, TOLERANCES[recipe])
    assert cpu.log[-1]["loss"] < cpu.log[0]["loss"] - 10 * TOLERANCES[recipe]


@pytest.mark.parametrize(
    ("arch", "recipe"),
    [("llama", "fp8_block"), ("qwen2", "mxfp8"), ("qwen3", "fp8"), ("qwen3", "fp16_scaler")],
)
def test_each_site_counts_what_it_counts_on_the_cpu(train, arch, recipe):
    """A first query's gradient is all noise. With 21 tokens, that is the share that a fingerprint allows."""

    def run(name, device):
        flags = f"--recipe {name} --device {device} --adam-eps 1e-3 --steps 3 --trace-every 3 {QUICK}"
        return train(
            flags,
            "--context=21",
            "--batch=2",
            "--grad-accum=1",
            model=model_of(arch, "round" if recipe == "fp8_block" else "odd"),
        )

    gpu, cpu, fp32 = run(recipe, "cuda"), run(recipe, "cpu"), run("fp32", "cpu")
    assert_follows(gpu, cpu, TOLERANCES["fp8" if "fp8" in recipe else recipe])
    ours, theirs = Fingerprint(gpu, fp32), Fingerprint(cpu, fp32)
    assert ours.formats == theirs.formats
    assert list(differences(ours, theirs)) == []


@pytest.mark.parametrize(("arch", "recipe"), [("qwen2", "bf16"), ("qwen3", "fp8")])
def test_neither_counting_nor_recomputing_changes_a_bit(train, arch, recipe):
    flags = f"--device cuda --recipe {recipe} --layers 2 --batch 1 --steps 12 --eval-every 0 {QUICK}"
    plain, other = (
        train(flags, *more, model=model_of(arch, "round"))
        for more in ([], ["--count-every=1", "--recompute"])
    )
    assert (other.column("loss"), other.weights) == (plain.column("loss"), plain.weights)


@pytest.mark.parametrize(("arch", "sizes"), [("llama", "round"), ("qwen2", "odd"), ("qwen3", "odd")])
def test_it_samples_the_cpu_s_tokens(train, arch, sizes):
    """A high rate makes the tokens depend on what came before them."""
    run = train(f"--device cpu --recipe fp32 --steps 150 --lr 0.01 {QUICK}", model=model_of(arch, sizes))
    flags = ["--model", run.out, "--prompt", "the", "--tokens", 6, "--temperature", 0, "--device"]
    gpu, cpu = (answer("sample", *flags, device)["ids"] for device in ("cuda", "cpu"))
    assert gpu == cpu and len(set(cpu)) > 2


@pytest.mark.parametrize("scheme", ["--weights int4 --group 8", "--activations int8"])
def test_a_quantized_model_has_the_cpu_s_loss(train, short_text, tmp_path, scheme):
    run = train(f"--device cpu --recipe fp32 --steps 20 {QUICK}", model=model_of("qwen2", "odd"))
    short_text.write_text(short_text.read_text()[:50])
    flags = ["--data", short_text, "--device"]
    answer("quantize", "--model", run.out, "--out", tmp_path / "q", *scheme.split(), *flags, "cuda")
    gpu, cpu = (
        answer("eval", "--model", tmp_path / "q", *flags, device)["loss"] for device in ("cuda", "cpu")
    )
    assert gpu == pytest.approx(cpu, abs=1e-4)
    assert cpu == pytest.approx(answer("eval", "--model", run.out, *flags, "cpu")["loss"], abs=0.1)
