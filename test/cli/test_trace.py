"""--trace-every and tensors.jsonl."""

import numpy as np
import pytest
from safetensors.numpy import load

from program import resume


@pytest.mark.parametrize("recipe", ["fp32", "fp16_scaler", "bf16_sr", "fp8", "nvfp4"])
def test_tracing_never_changes_the_bits(train, recipe):
    flags = f"--recipe {recipe} --qk-norm --grad-accum 2 --inject overflow@3 --steps 13 --count-every 20"
    traced, plain = train(f"{flags} --trace-every 3"), train(flags)
    assert traced.outcome == plain.outcome
    assert list(traced.trace) == [1, 3, 6, 9, 12] and not (plain.out / "tensors.jsonl").exists()
    for line in traced.trace[6].values():
        assert 0 < line["rms"] <= line["amax"]
        assert 0.5 * line["count"] < sum(line["histogram"].values()) <= line["count"]
        assert 1 - 1e-5 < line["amax"] / 2 ** max(map(int, line["histogram"])) < 2 + 1e-5


def test_the_figures_of_a_weight_are_numpy_s(train):
    name = "h.1.mlp.c_fc.weight"
    weight = load(train("--recipe fp8_current --steps 3").weights)[name]
    line = train("--recipe fp8_current --steps 4 --trace-every 4").trace[4][name]
    amax, size = np.abs(weight).max(), np.abs(weight)
    assert (line["layer"], line["format"], line["count"]) == (1, "e4m3", weight.size)
    assert [line["amax"], line["scale"]] == pytest.approx([amax, 448 / amax], rel=1e-5)
    assert line["rms"] == pytest.approx(np.sqrt(np.mean(weight**2)), rel=2e-4)
    exponents, counts = np.unique(np.frexp(size)[1] - 1, return_counts=True)
    assert line["histogram"] == dict(zip(map(str, exponents), counts))
    scaled = size * np.float32(448 / amax)
    assert line["subnormal"] == pytest.approx(
        np.mean((scaled > 2**-10) & (scaled < 2**-6 - 2**-10)), abs=1e-6
    )


def test_the_histogram_is_of_values_before_the_cast(train):
    line = train("--recipe fp16 --loss-shrink 1e-4 --trace-every 1 --steps 1").trace[1]["lm_head.grad_output"]
    below = sum(count for exponent, count in line["histogram"].items() if int(exponent) < -25)
    assert 0.1 < line["flushed"] == pytest.approx(below / line["count"], abs=1e-5)


def test_gradients_carry_their_loss_scale(train):
    scaled, plain = (
        train(f"--trace-every 1 --steps 1 --recipe {name}").trace[1] for name in ("fp16_scaler", "fp32")
    )
    assert scaled.keys() == plain.keys()
    for name, line in scaled.items():
        assert line["loss_scale"] == (65536 if ".grad_" in name else 1)
        assert line["rms"] / line["loss_scale"] == pytest.approx(plain[name]["rms"], rel=0.01)


def test_threads_and_ranks_give_the_same_trace(train):
    flags = "--recipe fp32 --trace-every 1 --steps 1"
    alone = train(f"{flags} --threads 1").trace[1]
    assert train(f"{flags} --threads 3").trace[1] == alone
    together = train(flags, ranks=2).trace[1]
    assert all(
        together[name] == line for name, line in alone.items() if not name.endswith(("_weight", "_bias"))
    )


def test_a_resume_and_a_rewind_leave_each_step_once(train):
    flags = "--trace-every 2 --checkpoint-every 3 --steps 8"
    whole, cut = train(flags), train(flags)
    cut.checkpoints[-1].unlink()
    assert resume(cut, "--steps 9").trace == whole.trace
    assert list(train(f"{flags} --rewind-on-spike --inject spike@6").trace) == [1, 2, 4, 6, 8]
    assert not (train("--overwrite", out=whole.out).out / "tensors.jsonl").exists()


@pytest.mark.parametrize(("flags", "ranks"), [("", 0), ("--grad-accum 2", 0), ("--grad-accum 2", 2)])
def test_the_head_s_gradients_count_once_for_each_chunk_of_logits(train, flags, ranks):
    sites = train(f"--recipe fp32 --steps 1 --trace-every 1 --logit-rows 13 {flags}", ranks=ranks).trace[1]
    for name in ("lm_head.grad_weight", "lm_head.grad_bias", "h.0.mlp.c_fc.grad_weight"):
        assert sites[name]["count"] == sum(sites[name]["histogram"].values()), name
    assert sites["lm_head.grad_weight"]["count"] >= 7 * sites["lm_head.weight"]["count"]
