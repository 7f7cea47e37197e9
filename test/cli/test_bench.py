"""`train_gpt bench`: that its figures agree with each other. No test here depends on how fast they are."""

import pytest

from program import ODD_MODEL, RECIPES, ROOT, execute, strict_json

QUICK = ["--seconds", 0, "--matmul-size", 40]


def bench(*flags, status=0):
    return execute(["bench", *QUICK, *flags], None, status)


def test_the_figures_follow_from_each_other():
    report = strict_json(bench(*ODD_MODEL.split(), "--json").stdout)
    rates = {row["format"]: row["tflops"] for row in report["matmuls"]}
    assert list(rates) == ["fp32", "tf32", "fp16", "bf16", "fp8"]
    assert [row["recipe"] for row in report["recipes"]] == RECIPES
    flops_per_token = 6 * (2 * 12 * 36 * 36 + 65 * 36) + 12 * 2 * 36 * 17
    for row in report["recipes"]:
        assert row["tokens_per_s"] * row["step_ms"] == pytest.approx(5 * 17 * 1000)
        assert row["tflops"] == pytest.approx(row["tokens_per_s"] * flops_per_token / 1e12)
        assert row["mfu"] == pytest.approx(row["tflops"] / rates[row["recipe"].removesuffix("_scaler")])
        assert row["memory_bytes"] > 16 * report["parameters"]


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
