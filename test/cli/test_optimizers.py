"""Adam's betas, the z-loss, the schedules and Muon. test/crosscheck compares them with PyTorch."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from program import resume

OPTIONS = [
    "--adam-beta1 0.8 --adam-beta2 0.95",
    "--z-loss 0.01",
    "--schedule linear --decay-steps 6",
    "--schedule wsd --cooldown 4 --decay-steps 6",
    "--optimizer muon",
    "--optimizer muon --recipe bf16_sr --arch qwen3",
    "--optimizer muon --recipe bf16_kahan",
    "--optimizer muon --recipe bf16_adam8",
]


@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_has_an_effect_and_resumes_bit_for_bit(train, option):
    whole = train(f"{option} --eval-every 3")
    assert resume(train(f"{option} --eval-every 3 --steps 3"), "--steps 6").outcome == whole.outcome
    assert train(f"{option} --eval-every 3 --threads 3").outcome == whole.outcome
    plain = train("--optimizer adamw " + option.removeprefix("--optimizer muon") if "muon" in option else "")
    assert plain.weights != whole.weights
    assert whole.log[-1]["loss"] < whole.log[0]["loss"] and not whole.alarms


def test_the_options_work_on_ranks(train):
    flags = "--recipe fp32 --optimizer muon --adam-beta2 0.9 --z-loss 0.01 --schedule wsd --threads 1"
    assert train(flags, ranks=2).column("loss") == pytest.approx(train(flags).column("loss"), abs=1e-4)


def test_the_z_loss_is_not_in_the_logged_loss(train):
    plain, with_z = train("--steps 1").log[0], train("--steps 1 --z-loss 1").log[0]
    assert with_z["loss"] == plain["loss"] and with_z["grad_norm"] > 1.5 * plain["grad_norm"]


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("linear", [4, 8, 6.5, 5, 3.5, 2]),
        ("wsd --cooldown 3", [4, 8, 8, 6, 4, 2]),
        ("wsd", [4, 8, 8, 8, 5, 2]),
    ],
)
def test_a_schedule_reaches_min_lr_at_the_last_update(train, schedule, rates):
    run = train(f"--lr 8e-3 --min-lr 2e-3 --warmup 2 --schedule {schedule}")
    assert run.column("lr") == pytest.approx([rate / 1000 for rate in rates])


def test_more_steps_put_off_the_cooldown(train):
    flags = "--schedule wsd --cooldown 2 --checkpoint-every 4 --eval-every 0"
    longer = train("--steps 9 --branch", train(flags).checkpoints[0])
    assert longer.weights == train(f"{flags} --steps 9").weights


@pytest.mark.parametrize("arch", ["gpt2", "llama"])
def test_muon_moves_each_matrix_of_a_layer_by_singular_values_near_one(train, arch):
    flags = f"--arch {arch} --recipe fp32 --optimizer muon --weight-decay 0 --steps 1 --batch 40 --lr"
    before, after = (load_file(train(flags, lr).out / "model.safetensors") for lr in (0, 0.01))
    for name, weights in before.items():
        change = (after[name] - weights) / 0.01
        if name.startswith("h.") and change.ndim == 2:
            values = np.linalg.svd(change / (0.2 * max(change.shape) ** 0.5), compute_uv=False)
            assert values[0] < 1.21 and np.median(values) > 0.65, name
        elif "ln_f" in name:
            assert np.abs(change) == pytest.approx(1, abs=1e-3)


def test_the_recipe_has_the_format_of_newton_schulz(train, tmp_path):
    def weights(name):
        path = tmp_path / f"{name}.json"
        path.write_text(json.dumps({"base": "bf16", "optimizer": {"newton_schulz": name}}))
        return train("--optimizer muon --recipe", path).weights

    found = [weights(name) for name in ("bf16", "fp32", "fp16", "e5m4")]
    assert len(set(found)) == 4 and found[0] == train("--optimizer muon --recipe bf16").weights


def test_muon_does_not_see_the_loss_scale_or_a_skipped_step(train):
    flags = "--optimizer muon --recipe fp16_scaler --steps 1"
    assert train(f"{flags} --inject overflow@1").weights == train(f"{flags} --lr 0").weights
    small, large = (train(f"{flags} --steps 6 --loss-scale", scale) for scale in (1024, 8192))
    assert small.column("loss") == pytest.approx(large.column("loss"), abs=1e-3)


def test_muon_s_lost_updates_raise_the_alarm(train):
    run = train("--optimizer muon --recipe bf16_pure --lr 1e-5")
    assert [alarm["kind"] for alarm in run.alarms] == ["stagnation"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--optimizer muon --zero-stage 1", "needs whole matrices"),
        ("--adam-beta1 1", "below 1"),
        ("--cooldown 2", "needs --schedule wsd"),
        ("--schedule wsd --cooldown 5 --warmup 2", "more than the 4 updates after the warm-up"),
    ],
)
def test_what_cannot_work_is_refused(refused, flags, cause):
    assert cause in refused(flags)


def test_a_run_from_saved_weights_logs_where_it_starts(train):
    first = train("--recipe fp8")
    tuned, unwatched = (train(f"--recipe fp8 --eval-every {every} --init", first.out) for every in (3, 0))
    assert tuned.column("initial_val_loss")[1:] == [None] * 5
    assert tuned.log[0]["initial_val_loss"] == pytest.approx(first.log[-1]["val_loss"], abs=0.01)
    assert tuned.weights == unwatched.weights
    assert "initial_val_loss" not in first.log[0] | unwatched.log[0]
    exact = train("--recipe fp32")
    assert train("--recipe fp32 --init", exact.out).log[0]["initial_val_loss"] == exact.log[-1]["val_loss"]
