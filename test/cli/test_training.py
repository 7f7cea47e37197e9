"""What a run computes and logs."""

import math

import pytest

from program import RECIPES


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.release_only
def test_every_recipe_learns_and_logs_every_key(train, recipe):
    run = train(f"--recipe {recipe} --steps 40 --eval-every 15 --lr 0.01")
    keys = {"step", "loss", "zero_grad_fraction", "nan_count", "inf_count", "loss_scale", "skipped"}
    keys |= {
        "grad_norm",
        "lr",
        "step_ms",
        "tokens_per_s",
        "flushed_fraction",
        "saturated_count",
        "bytes_sent",
    }
    assert all(line.keys() - {"val_loss"} == keys for line in run.log)
    assert run.column("step") == list(range(1, 41))
    assert [line["step"] for line in run.log if "val_loss" in line] == [15, 30, 40]
    assert run.log[-1]["val_loss"] < run.log[0]["loss"] - 1
    assert set(run.column("loss_scale")) == {65536 if recipe == "fp16_scaler" else 1}
    assert not any(run.column("skipped"))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.release_only
@pytest.mark.every_core
def test_the_thread_count_changes_no_bit(train, recipe):
    flags = f"--recipe {recipe} --steps 3 --width 72 --batch 23 --grad-clip 0.1 --threads"
    one, two, three = (train(flags, threads).outcome for threads in (1, 2, 3))
    assert one == two == three


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.release_only
def test_evaluation_leaves_no_trace(train, recipe):
    often, never = (train(f"--recipe {recipe} --eval-every {n}") for n in (1, 0))
    assert often.weights == never.weights
    assert often.column("flushed_fraction") == never.column("flushed_fraction")
    assert set(never.column("val_loss")) == {None}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "model",
    [
        "--layers 1 --width 40 --vocab-size 257 --batch 1 --context 7",
        "--layers 1 --width 1 --heads 1 --batch 1 --context 1",
    ],
)
def test_awkward_sizes_train(train, recipe, model):
    run = train(f"--recipe {recipe} --steps 30", model=model)
    assert all(math.isfinite(loss) for loss in run.column("loss"))
    assert not run.log[-1]["skipped"]


def test_the_portable_path_follows_the_best_one(train):
    best, portable = (train(f"--recipe fp32 --isa {isa}") for isa in ("auto", "portable"))
    assert portable.json("run.json")["about"]["isa"] == "portable"
    assert portable.column("loss") == pytest.approx(best.column("loss"), abs=1e-5)


def test_uneven_micro_batches_give_the_mean_over_the_batch(train):
    whole, split = (train(f"--recipe fp32 --grad-accum {parts}") for parts in (1, 3))
    for key in ("loss", "grad_norm"):
        assert split.column(key) == pytest.approx(whole.column(key), abs=1e-5)
    assert split.log[-1]["val_loss"] == pytest.approx(whole.log[-1]["val_loss"], abs=1e-5)


def test_tiny_gradients_underflow_in_fp16_alone(train):
    first = {recipe: train(f"--recipe {recipe} --loss-shrink 1e-5 --steps 1").log[0] for recipe in RECIPES}
    unshrunk = train("--recipe fp32 --steps 1").log[0]
    assert first["fp32"]["loss"] == unshrunk["loss"]
    assert first["fp32"]["grad_norm"] == pytest.approx(1e-5 * unshrunk["grad_norm"], rel=1e-4)
    for recipe, line in first.items():
        if recipe == "fp16":
            assert line["zero_grad_fraction"] > 0.5 and line["flushed_fraction"] > 0.5
        else:
            assert line["zero_grad_fraction"] < 0.02 and line["flushed_fraction"] < 0.02
            assert line["grad_norm"] == pytest.approx(first["fp32"]["grad_norm"], rel=0.05)


@pytest.mark.parametrize(
    "flags",
    [
        "--lr 1e-2",
        "--adam-eps 1e-3",
        "--weight-decay 0.5",
        "--warmup 3",
        "--schedule cosine",
        "--grad-clip 0.01",
        "--loss-shrink 1e-6",
        "--loss-scale 1",
        "--growth-interval 2 --growth-factor 1.7",  # a power of two would change no bit
        "--qk-norm",
        "--no-attn-scale",
        "--embed-gain 2",
        "--qk-init-gain 2",
        "--seed 1",
        "--data-order sequential",
        "--val-fraction 0.5",
        "--tokenizer bytes",
    ],
)
@pytest.mark.release_only
def test_each_option_changes_the_result(train, flags):
    assert train(f"--recipe fp16_scaler {flags}").column("loss") != train("--recipe fp16_scaler").column(
        "loss"
    )


def test_the_schedule(train):
    run = train("--steps 8 --lr 0.01 --warmup 2 --schedule cosine --decay-steps 6")
    falling = [0.001 + 0.009 * (1 + math.cos(math.pi * k / 4)) / 2 for k in range(1, 5)]
    assert run.column("lr") == pytest.approx([0.005, 0.01, *falling, 0.001, 0.001])


def test_clipping_sees_unscaled_gradients(train):
    # Adam ignores a gradient's size unless epsilon is as large.
    flags = "--grad-clip 0.1 --adam-eps 0.01 --lr 0.1 --recipe"
    scaled, plain = train(flags, "fp16_scaler"), train(flags, "fp32")
    assert min(plain.column("grad_norm")) > 0.1
    assert scaled.column("loss") == pytest.approx(plain.column("loss"), abs=2e-3)
