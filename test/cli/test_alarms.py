"""Each alarm on a run that really fails that way, and its remedy followed."""

import json
import random
import re

import pytest

from program import ALL_RECIPES, LOST_TAIL, ROOT, resume, strict_json

SCORES = f"--recipe {ROOT}/configs/recipes/fp16_scores.json --no-attn-scale --qk-init-gain 400"
SHRUNK = "--recipe fp16 --loss-shrink 1e-5 --adam-eps 1e-14"


def kinds(run):
    return [alarm["kind"] for alarm in run.alarms]


def first_flags(alarm):
    """Of the first way out that the remedy offers."""
    return re.search(r"--[a-z-]+( [^\s,]+)?( --[a-z-]+ [^\s,]+)*", alarm["remedy"]).group()


def test_underflow_is_raised_once_everywhere_and_its_remedy_cures_the_run(train):
    run = train(f"{SHRUNK} --steps 30")
    (alarm,) = run.alarms
    assert (alarm["kind"], alarm["level"], alarm["step"]) == ("underflow", "warning", 3)
    assert ".grad_" in alarm["tensor"] and alarm["value"] > 0.9
    assert run.stderr.count(alarm["message"]) == 1 and alarm["remedy"] in run.stderr
    assert alarm["message"] in run.stdout
    assert run.json("run.json")["about"]["alarms"] == [alarm]
    cured, wide = (train(f"{SHRUNK} --steps 30 {flags}") for flags in (first_flags(alarm), "--recipe fp32"))
    assert not cured.alarms
    assert cured.log[-1]["loss"] == pytest.approx(wide.log[-1]["loss"], abs=0.05)
    assert run.log[-1]["loss"] > wide.log[-1]["loss"] + 0.3


@pytest.mark.parametrize("ranks", [0, 2])
def test_a_lost_tail_is_underflow_where_it_does_harm(train, offset_gpt2, gpt2, ranks):
    flags = f"{LOST_TAIL} --init"
    run = train(flags, offset_gpt2, model="", ranks=ranks)
    (alarm,) = run.alarms
    assert (alarm["kind"], alarm["step"], alarm["tensor"]) == ("underflow", 8, "lm_head.grad_output")
    assert run.outcome == train(flags, offset_gpt2, "--no-alarms", model="", ranks=ranks).outcome
    assert not train(flags, offset_gpt2, *first_flags(alarm).split(), model="").alarms
    harmless = train(flags, gpt2.folder, "--loss-shrink", 0.004, model="")
    assert harmless.log[7]["flushed_fraction"] > 0.1 and not harmless.alarms


def test_a_skipped_step_only_puts_the_tail_s_measurement_off(train, offset_gpt2):
    (alarm,) = train(f"{LOST_TAIL} --inject overflow@8 --init", offset_gpt2, model="").alarms
    assert (alarm["kind"], alarm["step"]) == ("underflow", 9)


def test_a_tail_is_measured_on_a_rare_counted_step(train, offset_gpt2):
    flags = f"{LOST_TAIL} --inject overflow@8-10 --count-every 13 --steps 14 --init"
    (alarm,) = train(flags, offset_gpt2, model="").alarms
    assert (alarm["kind"], alarm["step"]) == ("underflow", 13)


# The skipped step takes the scale below 1, and from then on the gradients underflow.
SINKING = (
    f"{SHRUNK} --recipe fp16_scaler --backoff-factor 1e-5 --inject overflow@11 "
    "--count-every 20 --eval-every 0"
)


def counted_after_ten(run):
    return [line["step"] for line in run.log[10:] if line["flushed_fraction"] is not None]


@pytest.mark.parametrize(
    ("flags", "ranks", "counted", "raised"),
    [
        ("", 0, [20, 21, 22, 40], [22]),
        ("--inject overflow@11,21", 2, [20, 21, 22, 23, 40], [23]),
        ("--growth-interval 9 --growth-factor 1e4 --backoff-factor 1e-9 --steps 23", 0, [20, 21], []),
        ("--no-alarms", 0, [20, 40], []),
    ],
    ids=["plain", "past a skipped step", "recovering", "unwatched"],
)
def test_after_a_bad_counted_step_all_count_until_the_alarm_is_decided(train, flags, ranks, counted, raised):
    run = train(f"{SINKING} --steps 42 {flags}", ranks=ranks)
    assert counted_after_ten(run) == counted
    assert [alarm["step"] for alarm in run.alarms if alarm["kind"] == "underflow"] == raised


def test_a_resumed_run_counts_the_steps_that_an_unbroken_one_does(train):
    whole = train(f"{SINKING} --steps 24 --checkpoint-every 20")
    want = whole.outcome, whole.alarms
    stopped = resume(train(f"{SINKING} --steps 21"), "--steps 24")
    assert (stopped.outcome, stopped.alarms) == want
    for lost in (whole.checkpoints[-1], whole.out / "model.safetensors"):  # as after a kill past the alarm
        lost.unlink()
    assert (resume(whole).outcome, whole.alarms) == want


def test_underflow_under_a_scaler_names_a_scale_that_is_enough(train):
    flags = f"{SHRUNK} --recipe fp16_scaler --loss-scale 1"
    assert not train(flags, *first_flags(train(flags).alarms[0]).split()).alarms


@pytest.mark.parametrize(
    ("site", "format_name", "flags", "kind"),
    [
        ("h.1.mlp.c_fc.grad_output", "fp16", "--loss-shrink 1e-5 --adam-eps 1e-14", "underflow"),
        ("h.1.mlp.c_fc.grad_input", "fp16", "--loss-shrink 1e10", "overflow_backward"),
        ("h.0.attn.c_proj.grad_weight", "fp16", "--loss-shrink 1e10", "overflow_backward"),
        ("h.1.attn.grad_scores", "fp16", "--loss-shrink 1e12", "overflow_backward"),
        ("h.1.ln_2.residual", "fp16", "--embed-gain 1e5", "overflow_forward"),
        ("h.1.attn.c_attn.output", "fp16", "--qk-init-gain 1e5", "overflow_forward"),
    ],
)
def test_the_one_narrow_site_is_the_one_that_is_named(train, tmp_path, site, format_name, flags, kind):
    (tmp_path / "one.json").write_text(json.dumps({"rules": [{"sites": site, "format": format_name}]}))
    assert [(a["kind"], a["tensor"]) for a in train(f"--recipe one.json {flags}").alarms] == [(kind, site)]


def test_overflowing_scores_collapse_the_scale_and_the_remedy_is_not_a_scale(train):
    forward, collapse = train(f"{SCORES} --steps 12").alarms
    assert (forward["kind"], forward["tensor"], forward["step"]) == ("overflow_forward", "h.0.attn.scores", 1)
    assert "layer 0" in forward["message"] and "no loss scale can help" in forward["message"]
    assert (collapse["kind"], collapse["tensor"], collapse["value"]) == (
        "scale_collapse",
        "h.0.attn.scores",
        256,
    )
    assert not train(f"{SCORES} --steps 12 {first_flags(forward)}").alarms


def test_an_overflow_is_found_where_nothing_is_narrow(train):
    (alarm,) = train("--recipe fp32 --qk-init-gain 1e25").alarms
    assert (alarm["kind"], alarm["tensor"]) == ("overflow_forward", "h.0.attn.scores")


def test_a_fixed_scale_that_is_too_high_gets_one_that_works(train):
    flags = "--recipe fp16_static --loss-scale 1e9"
    (alarm,) = train(flags).alarms
    assert (alarm["kind"], alarm["tensor"]) == ("overflow_backward", "lm_head.grad_output")
    cured = train(f"{flags} {first_flags(alarm)}")
    assert not cured.alarms and not any(cured.column("skipped"))


@pytest.mark.parametrize("flags", ["--loss-scale 1e12", "--growth-interval 1", "--inject overflow@5,9-12"])
def test_the_scaler_s_ordinary_work_is_no_alarm(train, flags):
    run = train(f"--recipe fp16_scaler --steps 45 {flags}")
    assert any(run.column("skipped")) and not run.alarms


def test_a_scale_that_keeps_halving(train):
    (alarm,) = train("--recipe fp16_scaler --steps 16 --inject overflow@5-16").alarms
    assert (alarm["kind"], alarm["step"]) == ("scale_collapse", 13)
    (alarm,) = train("--recipe fp16_scaler --steps 45 --loss-shrink 1e9").alarms
    assert (alarm["kind"], alarm["tensor"]) == ("scale_collapse", "lm_head.grad_output")


def test_a_stale_scale_saturates(train):
    flags = "--recipe fp8 --inject range@4"
    (alarm,) = train(flags).alarms
    assert (alarm["kind"], alarm["step"]) == ("saturation", 4) and alarm["tensor"].endswith("mlp.c_fc.weight")
    assert not train(f"{flags} {first_flags(alarm)}").alarms


def test_small_updates_stagnate(train):
    flags = "--recipe bf16_pure --lr 3e-5"
    (alarm,) = train(flags).alarms
    assert alarm["kind"] == "stagnation" and ".mlp." in alarm["tensor"] and alarm["value"] > 0.5
    for cure in (first_flags(alarm), "--recipe bf16_sr", "--recipe bf16", "--lr 3e-3 --warmup 1000"):
        assert not train(f"{flags} {cure}").alarms
    assert kinds(train("--recipe fp32 --lr 1e-10")) == ["stagnation"]


def test_stagnation_shows_when_the_warm_up_ends(train):
    (alarm,) = train("--recipe bf16_pure --lr 1e-5 --warmup 9 --steps 12").alarms
    assert (alarm["kind"], alarm["step"]) == ("stagnation", 9)


@pytest.mark.parametrize(("shrink", "cause"), [(1e-11, "epsilon"), (1e25, "overflowed")])
def test_updates_that_adam_itself_stalls(train, shrink, cause):
    flags = f"--recipe fp32 --loss-shrink {shrink} --steps 12"
    stalled = train(flags)
    (alarm,) = stalled.alarms
    assert alarm["kind"] == "stagnation" and cause in alarm["message"]
    cured = train(f"{flags} {first_flags(alarm)}")
    assert not cured.alarms and cured.log[-1]["loss"] < stalled.log[-1]["loss"] - 0.2


@pytest.mark.parametrize(
    ("flags", "pause"), [("--inject spike@10", 9), ("--recipe fp16_scaler --inject overflow@3-14", 7)]
)
def test_a_resumed_run_raises_what_a_whole_one_does(train, flags, pause):
    whole, resumed = train(f"{flags} --steps 13"), resume(train(f"{flags} --steps {pause}"), "--steps 13")
    (want,), (got,) = whole.alarms, resumed.alarms
    assert [got[key] for key in ("kind", "step", "tensor")] == [
        want[key] for key in ("kind", "step", "tensor")
    ]


def test_adam_in_fp16(train):
    run = train("--recipe fp16_pure")
    assert kinds(run) == ["optimizer_underflow", "overflow_forward"]
    assert run.alarms[0]["step"] == 1 and "1e-08 is 0 in fp16" in run.alarms[0]["message"]
    assert not train(first_flags(run.alarms[0])).alarms
    (alarm,) = train("--recipe fp16_pure --adam-eps 1e-3").alarms
    assert alarm["kind"] == "optimizer_underflow" and "epsilon alone" in alarm["message"]


def test_a_spike_names_the_weights_that_grew(train):
    (alarm,) = train("--steps 12 --inject spike@10").alarms
    assert (alarm["kind"], alarm["step"], alarm["tensor"]) == ("spike", 10, "ln_f.weight")
    assert not train("--steps 12 --inject spike@10 --spike-factor 1000").alarms


@pytest.mark.parametrize("recipe", [name for name in ALL_RECIPES if name != "fp16_pure"])
@pytest.mark.release_only
def test_a_healthy_run_raises_nothing(train, recipe):
    assert not train(f"--recipe {recipe} --steps 33 --eval-every 0").alarms


@pytest.mark.release_only
def test_a_passing_dip_in_the_scores_gradient_is_no_alarm(train, text):
    """While a model learns which of thousands of characters are rare, attention has next to no gradient."""
    generator = random.Random(0)
    lines = (ROOT / "LICENSE").read_text().splitlines() * 200
    text.write_text("".join(f"{line}{chr(0x4E00 + generator.randrange(4000))}\n" for line in lines))
    run = train("--recipe fp16 --steps 10 --trace-every 8 --eval-every 0", model="")
    assert run.trace[8]["h.3.attn.grad_scores"]["flushed"] > 0.4 and not run.alarms


def test_gradients_that_really_are_zero_never_count(train, text):
    generator = random.Random(1)
    rare = [chr(0x4E00 + i) for i in range(2000)]
    text.write_text(
        "".join(line + generator.choice(rare) for line in text.read_text().splitlines()) + "".join(rare)
    )
    run = train("--recipe fp16 --steps 12 --val-fraction 0.2 --eval-every 0")
    assert run.log[-1]["zero_grad_fraction"] > 0.3 and not run.alarms
    assert not train("--recipe fp16 --context 1 --vocab-size 3000 --eval-every 0").alarms


@pytest.mark.parametrize("flags", [SHRUNK, SCORES, "--recipe fp8 --inject overflow@2,range@4"])
def test_alarms_never_change_the_training(train, flags):
    silent = train(f"{flags} --no-alarms")
    assert not silent.alarms and silent.outcome == train(flags).outcome


def test_stop_on_alarm_saves_and_a_resumed_run_goes_past_it(train, refused):
    stopped = train(f"{SHRUNK} --stop-on-alarm --eval-every 0", status=3)
    assert len(stopped.log) == 3 and "underflow" in stopped.json("run.json")["about"]["reason"]
    resumed = resume(stopped, "--json")
    assert kinds(resumed) == ["underflow"] and strict_json(resumed.stdout)["alarms"] == resumed.alarms
    assert resumed.outcome == train(f"{SHRUNK} --eval-every 0").outcome
    assert "needs --alarms" in refused("--no-alarms --stop-on-alarm")


def test_a_comparison_repeats_them(train):
    result = train("--recipes fp32,fp16 --shrinks 1e-5 --adam-eps 1e-14", command="compare")
    wide, narrow = (row["alarms"] for row in result.json("summary.json")["runs"])
    assert not wide and narrow[0]["kind"] == "underflow" and narrow[0]["remedy"] in result.stdout


@pytest.mark.parametrize("flags", [SHRUNK, SCORES, "--recipe bf16_pure --lr 3e-5 --zero-stage 1"])
def test_ranks_raise_one_alarm_together(train, flags):
    alone, together = (train(f"{flags} --stop-on-alarm", status=3, ranks=ranks) for ranks in (0, 2))
    assert kinds(together) == kinds(alone) and together.stderr.count("Remedy") == 1
    assert together.alarms[0]["value"] == pytest.approx(alone.alarms[0]["value"], rel=0.01)
