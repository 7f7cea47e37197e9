"""`train_gpt bench`: that its figures agree with each other. No test here depends on how fast they are."""

import pytest
from safetensors.numpy import load

from program import ODD_MODEL, RECIPES, ROOT, execute, strict_json

QUICK = ["--seconds", 0, "--matmul-size", 40]


def bench(*flags, status=0):
    return execute(["bench", *QUICK, *flags], None, status)


def test_the_figures_follow_from_each_other():
    report = strict_json(bench(*ODD_MODEL.split(), "--json").stdout)
    rates = {row["format"]: row["tflops"] for row in report["matmuls"]}
    assert list(rates) == ["fp32", "tf32", "fp16", "bf16", "fp8"]
    assert [row["recipe"] for row in report["recipes"]] == RECIPES
    for row in report["recipes"]:
        assert row["tokens_per_s"] * row["step_ms"] == pytest.approx(5 * 17 * 1000)
        assert row["mfu"] == pytest.approx(row["tflops"] / rates[row["recipe"].removesuffix("_scaler")])
        assert row["memory_bytes"] > 16 * report["parameters"]


def test_the_flops_are_those_of_the_model_s_own_matrices(train):
    """A multiply-add is two FLOPs, and the backward pass has two matmuls for each one of the forward pass."""
    weights = load(train("--steps 1 --vocab-size 65").weights)
    matrices = [w for name, w in weights.items() if w.ndim == 2 and name not in ("wte.weight", "wpe.weight")]

    def multiply_adds_per_token(context):
        flags = [*ODD_MODEL.split(), "--context", context, "--recipes", "fp32", "--json"]
        (row,) = strict_json(bench(*flags).stdout)["recipes"]
        return row["tflops"] * 1e12 / row["tokens_per_s"] / (2 * 3)

    short, long = multiply_adds_per_token(10), multiply_adds_per_token(20)
    assert 2 * short - long == pytest.approx(sum(w.size for w in matrices))  # extrapolated to no attention
    # For each token in its context, a token's query meets a key and its probability meets a value.
    keys_and_values = sum(w.size * 2 / 3 for name, w in weights.items() if name.endswith("c_attn.bias"))
    assert (long - short) / 10 == pytest.approx(keys_and_values)


def test_a_stated_peak_and_the_table():
    flags = [*ODD_MODEL.split(), "--recipes", "bf16", "--peak-tflops", 2]
    (row,) = strict_json(bench(*flags, "--json").stdout)["recipes"]
    assert row["mfu"] == pytest.approx(row["tflops"] / 2)
    lines = bench(*flags, "--device", "cpu").stdout.splitlines()
    assert [line.endswith("emulated") for line in lines[1:6]] == [False, True, True, True, True]
    assert lines[-1].startswith("bf16 ")


def test_a_recipe_whose_loss_is_not_finite_gets_no_speed():
    flags = [*ODD_MODEL.split(), "--recipes", "fp16_pure,bf16", "--embed-gain", 1e5, "--count-every", 10**12]
    overflowing, sound = strict_json(bench(*flags, "--json").stdout)["recipes"]
    assert overflowing.keys() == {"recipe", "refused"} and "not finite" in overflowing["refused"]
    assert sound["tokens_per_s"] > 0


def test_a_config_of_a_run_is_taken_and_a_model_that_cannot_fit_is_a_row():
    config = ["--config", ROOT / "configs/gpt2_1558m.json"]
    report = strict_json(bench(*config, "--batch", 100000, "--recipes", "fp8", "--json").stdout)
    assert report["parameters"] == 1557611200 + 47 * 1600  # the padding
    assert "--grad-accum" in report["recipes"][0]["refused"] or "--width" in report["recipes"][0]["refused"]
    assert "belongs to `train_gpt train`" in bench("--steps", 5, status=2).stderr
