"""What a run computes and logs."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load, save_file

from program import RECIPES, first_gradients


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


@pytest.mark.release_only
def test_the_optimizer_s_options_give_the_first_update_of_adamw(train):
    """At its first step, AdamW decays a weight and moves it by lr * g / (|g| + epsilon)."""
    start = load(train("--recipe fp32 --steps 1 --lr 0").weights)
    gradients = first_gradients(train("--recipe fp32 --steps 1"))
    norm = math.sqrt(sum((g**2).sum() for g in gradients.values()))
    defaults = {"lr": 3e-3, "epsilon": 1e-4, "decay": 0.01, "vector_decay": 0.01, "factor": 1}
    for flags, changes in {
        "--lr 1e-2": {"lr": 1e-2},
        "--adam-eps 1e-3": {"epsilon": 1e-3},
        "--weight-decay 0.5": {"decay": 0.5, "vector_decay": 0.5},
        "--weight-decay 0.5 --decay matrices": {"decay": 0.5, "vector_decay": 0},
        "--warmup 3": {"lr": 1e-3},
        "--grad-clip 0.01": {"factor": 0.01 / norm},
        "--loss-shrink 0.125": {"factor": 0.125},
    }.items():
        want = SimpleNamespace(**defaults | changes)
        got = load(train(f"--recipe fp32 --steps 1 --adam-eps 1e-4 {flags}").weights)
        for name, weight in start.items():
            g = gradients[name] * want.factor
            decayed = weight * (1 - want.lr * (want.decay if weight.ndim == 2 else want.vector_decay))
            updated = decayed - want.lr * g / (abs(g) + want.epsilon)
            # The tolerances allow for a few roundings in fp32.
            np.testing.assert_allclose(got[name], updated, rtol=5e-7, atol=2e-8, err_msg=f"{flags}: {name}")


@pytest.mark.release_only
def test_the_model_s_options_equal_a_change_of_its_weights(train, tmp_path):
    def first_step(flags):
        return train(f"--recipe fp32 --steps 1 --lr 0 {flags}")

    def with_weights(queries=1, keys=1, embeddings=1):
        """Returns the flag that starts from the default weights, times these factors."""
        by_column = np.repeat(np.float32([queries, keys, 1]), 36)
        factors = {"c_attn": by_column, "wte": embeddings, "wpe": embeddings}
        scaled = {name: w * factors.get(name.split(".")[-2], 1) for name, w in load(plain.weights).items()}
        save_file(scaled, tmp_path / "start.safetensors")
        return "--heads 3 --init start.safetensors"

    def assert_same_loss(run, other):
        assert run.log[0]["loss"] == pytest.approx(other.log[0]["loss"], abs=1e-5)
        assert run.log[0]["loss"] != pytest.approx(plain.log[0]["loss"], abs=1e-4)

    plain = first_step("")
    assert_same_loss(first_step("--embed-gain 2"), first_step(with_weights(embeddings=2)))
    assert_same_loss(first_step("--no-attn-scale"), first_step(with_weights(queries=math.sqrt(36 / 3))))
    assert_same_loss(first_step("--qk-norm"), first_step(f"--qk-norm {with_weights(queries=4, keys=2)}"))
    name = "h.1.attn.c_attn.weight"
    gains = load(first_step("--qk-init-gain 2").weights)[name] / load(plain.weights)[name]
    assert (gains == np.repeat([2, 2, 1], 36)).all()


@pytest.mark.release_only
def test_two_seeds_draw_unrelated_weights(train):
    a, b = (load(train(f"--steps 1 --lr 0 --seed {seed}").weights)["h.0.mlp.c_fc.weight"] for seed in (0, 1))
    assert abs(np.corrcoef(a.flat, b.flat)[0, 1]) < 5 / math.sqrt(a.size)  # five standard deviations


@pytest.mark.release_only
def test_batches_follow_their_order_and_never_reach_the_held_out_text(train, tmp_path):
    """Each character occurs once, so the embeddings that get a gradient show which ones were read."""
    (tmp_path / "once.txt").write_text("".join(map(chr, range(0x100, 0x100 + 400))), encoding="utf-8")

    def characters_read(flags):
        run = train(f"--data once.txt --recipe fp32 --eval-every 0 {flags}")
        return np.flatnonzero(load(run.checkpoints[-1].read_bytes())["state.adam_m.wte.weight"].any(axis=1))

    assert list(characters_read("--data-order sequential --steps 2")) == list(range(2 * 5 * 17))
    for order in ("sequential", "random"):
        assert 160 < characters_read(f"--data-order {order} --steps 20 --val-fraction 0.5").max() < 200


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
