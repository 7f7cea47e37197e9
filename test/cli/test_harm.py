"""Harm that no count shows, the remedies that trials find for it, and --amend, with which they are pasted."""

import json
import random

import pytest

from bench_alarms import pasted_flags
from program import ALL_RECIPES, LOST_TAIL, execute, resume

MODEL = "--layers 2 --width 48 --heads 3 --context 16 --batch 8 --eval-every 0"
FLUSHED_WEIGHTS = {"sites": "h.*.weight", "format": "e2m1"}


@pytest.fixture
def amended(train):
    def run(*changes, flags="", **options):
        more = [word for change in changes for word in ("--amend", json.dumps(change))]
        return train(f"--steps 10 {flags}", *more, model=MODEL, **options)

    return run


def following(run, *more):
    """Repeats a run with its remedies, as the manual says to."""
    out = run.out.with_name(f"{run.out.name}_cured")
    return execute(["--config", run.out / "run.json", *pasted_flags(run.alarms), *more, "--out", out], out)


def final_loss(run):
    return sum(run.column("loss")[-10:]) / 10


@pytest.mark.parametrize(
    ("rule", "flags", "cure"),
    [
        (FLUSHED_WEIGHTS, "", FLUSHED_WEIGHTS | {"scaling": "block"}),
        (
            FLUSHED_WEIGHTS,
            "--arch llama --recipe bf16_kahan",
            FLUSHED_WEIGHTS | {"format": "e4m3", "scaling": "block"},
        ),
        (
            {"sites": "*.accumulator", "format": "e2m1"},
            "--recipe fp32",
            {"sites": "*.accumulator", "recipe": "bf16"},
        ),
        (
            {"sites": "h.*.mlp.*.grad_weight", "format": "e2m1"},
            "--recipe nvfp4",
            {"sites": "h.*.mlp.*.grad_weight", "recipe": "bf16"},
        ),
        (
            {"sites": "h.1.*.grad_output", "format": "e3m1", "scaling": "none"},
            "",
            {"sites": "h.1.*.grad_output", "format": "e3m1", "scaling": "block"},
        ),
    ],
)
def test_one_rule_covers_the_harmed_sites_and_cures_the_run(amended, rule, flags, cure):
    flags += " --steps 40"
    run, healthy = amended(rule, flags=flags), amended(flags=flags)
    assert run.alarms[0]["step"] <= 8
    assert json.loads(pasted_flags(run.alarms)[1]) == cure
    cured = following(run)
    assert not cured.alarms
    assert final_loss(cured) - final_loss(healthy) < 0.2 * (final_loss(run) - final_loss(healthy))


@pytest.mark.parametrize("flags", ["", "--batch 1 --context 64", "--recompute --grad-accum 8"])
def test_the_alarm_names_the_weights_even_with_little_memory_to_borrow(amended, flags):
    (alarm,) = amended(FLUSHED_WEIGHTS, flags=flags).alarms
    assert (alarm["kind"], alarm["step"], alarm["tensor"]) == ("update_error", 8, "h.0.attn.c_attn.weight")
    assert alarm["value"] > 0.9 and "to e2m1, among 8 sites" in alarm["message"]


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_trials_leave_no_trace_and_take_no_memory(amended, recipe):
    """An uncounted step reads the working copies that the trial has overwritten."""
    arch = ["gpt2", "llama"][ALL_RECIPES.index(recipe) % 2]
    flags = f"--recipe {recipe} --arch {arch} --head tied --adam-eps 1e-4 --count-every 12 --steps 14"
    watched, unwatched = (
        amended(flags=f"{flags} {flag} --inject overflow@8-10") for flag in ("", "--no-alarms")
    )
    assert watched.outcome == unwatched.outcome
    assert watched.stderr.partition("\nmemory")[2][:40] == unwatched.stderr.partition("\nmemory")[2][:40]


def test_ranks_and_a_resumed_run_raise_the_same_alarm(amended):
    whole = amended(FLUSHED_WEIGHTS)
    assert resume(amended(FLUSHED_WEIGHTS, flags="--steps 5"), "--steps 10").alarms == whole.alarms
    flags = "--zero-stage 1 --gather-format bf16"
    together = amended(FLUSHED_WEIGHTS, flags=flags, ranks=2)
    assert [alarm["remedy"] for alarm in together.alarms] == [whole.alarms[0]["remedy"]]
    assert together.outcome == amended(FLUSHED_WEIGHTS, flags=f"{flags} --no-alarms", ranks=2).outcome


def test_a_file_s_underflow_gets_a_loss_scale_that_can_be_pasted(train, offset_gpt2, tmp_path):
    (tmp_path / "mine.json").write_text('{"base": "fp16"}')
    run = train(f"{LOST_TAIL} --recipe mine.json --init", offset_gpt2, model="")
    assert pasted_flags(run.alarms)[:3] == ["--amend", '{"loss_scaling": "dynamic"}', "--loss-scale"]
    assert not following(run).alarms


def test_a_remedy_for_underflow_mends_the_epsilon_that_would_fail_next(amended):
    run = amended(flags="--recipe fp16 --loss-shrink 1e-7 --steps 40")
    assert final_loss(following(run)) == pytest.approx(final_loss(amended(flags="--steps 40")), abs=0.01)


@pytest.mark.parametrize(("shrink", "kinds"), [(1e-3, []), (1e-7, ["stagnation"])])
def test_an_epsilon_that_dominates(amended, shrink, kinds):
    run = amended(flags=f"--loss-shrink {shrink}")
    assert [alarm["kind"] for alarm in run.alarms] == kinds
    assert all("epsilon dominates" in alarm["message"] for alarm in run.alarms)
    assert final_loss(following(run)) == pytest.approx(final_loss(amended()), abs=0.01)


def test_updates_that_round_away_because_of_epsilon_are_blamed_on_it(amended):
    (alarm,) = amended(flags="--recipe bf16_pure --loss-shrink 1e-7").alarms
    assert pasted_flags([alarm]) == ["--adam-eps", "1e-15"]


def test_a_stale_scale_gets_the_margin_that_it_needs(amended):
    run = amended({"name": "mine"}, flags="--recipe fp8 --inject range@4")
    flag, margin = pasted_flags(run.alarms)
    assert (flag, margin) in [("--amax-margin", "4"), ("--amax-margin", "5")]  # The jump is a factor of 16.
    assert following(run).log[3]["saturated_count"] < run.log[3]["saturated_count"] / 1000


def test_the_blame_is_right_where_a_mixed_recipe_needs_more_memory_than_the_run(amended):
    run = amended({"sites": "*.accumulator", "format": "e2m1"}, flags="--grad-accum 4")
    assert json.loads(pasted_flags(run.alarms)[1]) == {"sites": "*.accumulator", "recipe": "bf16"}


def test_moments_in_fp16_are_mended_within_the_recipe(amended):
    cured = following(amended({"optimizer": {"moments": "fp16"}}, flags="--recipe mxfp8"))
    assert cured.outcome == amended(flags="--recipe mxfp8").outcome


def test_a_rate_that_is_far_too_low_gets_one_that_learns(amended):
    run = amended(flags="--recipe fp32 --lr 1e-10")
    assert following(run).log[-1]["loss"] < run.log[-1]["loss"] - 0.5


def test_an_amended_recipe_never_has_a_built_in_name(amended):
    for change in ({"name": "fp8"}, {"base": "fp8"}):
        assert amended(change).json("run.json")["about"]["recipe"] == "fp8_amended"


def test_a_comparison_says_how_to_follow_a_remedy(train):
    result = train("--recipes fp32,fp16_pure --shrinks 1", command="compare")
    assert "train_gpt --config" in result.stdout


def test_a_file_s_stagnation_gets_kahan_summation(amended):
    run = amended({"name": "mine"}, flags="--recipe bf16_pure --lr 3e-5")
    cured = following(run)
    assert run.alarms and not cured.alarms
    assert cured.json("run.recipe.json")["optimizer"] == {"rounding": "kahan"}


@pytest.mark.release_only
@pytest.mark.parametrize(
    ("flags", "kind"), [("", "spike"), ("--lr 1 --warmup 100 --spike-factor 9", "plateau")]
)
def test_too_high_a_rate_gets_a_number(amended, flags, kind):
    run = amended(flags=f"--recipe fp32 --lr 0.5 --steps 640 {flags}")
    assert run.alarms[0]["kind"] == kind
    assert pasted_flags(run.alarms[:1]) == ["--lr", "0.02"]
    cured = following(run)
    assert not cured.alarms and final_loss(cured) < final_loss(run) - 0.5


def test_independent_tokens_are_a_plateau_unless_the_rate_is_low(amended, text):
    text.write_text("".join(random.Random(0).choices("ab", k=20000)), encoding="utf-8")
    assert not amended(flags="--lr 1e-4 --steps 192").alarms
    (alarm,) = amended(flags="--lr 0.03 --steps 192").alarms
    assert alarm["kind"] == "plateau" and "frequencies alone give 0.693" in alarm["message"]


def test_a_hard_batch_is_no_spike(amended, text):
    """The 30th batch is the first with these characters, and the next is as the earlier ones were."""
    easy, hard = text.read_text(encoding="utf-8"), "".join(random.Random(0).choices("ABCDEFGHIJ", k=128))
    text.write_text(easy[: 29 * 128] + hard + easy, encoding="utf-8")
    run = amended(flags="--data-order sequential --steps 33 --lr 1e-2")
    assert run.log[29]["loss"] > 2 * run.log[28]["loss"] and not run.alarms


def test_amendments_make_the_recipe_of_a_file(amended, tmp_path):
    first, second = {"sites": "h.0.*", "recipe": "fp8"}, {"sites": "*.probs", "format": "fp16"}
    whole = {
        "base": "bf16_sr",
        "loss_scaling": "static",
        "optimizer": {"moments": "bf16"},
        "rules": [first, second],
    }
    (tmp_path / "whole.json").write_text(json.dumps(whole))
    keys = {"loss_scaling": "static", "optimizer": {"moments": "bf16"}, "rules": [second]}
    run = amended(first, keys, flags="--recipe bf16_sr --steps 4")
    assert run.json("run.recipe.json") == whole | {"name": "bf16_sr_amended"}
    assert resume(run, "--steps 10").outcome == amended(flags="--recipe whole.json").outcome
    assert "cannot change its recipe" in resume(run, "--amend {}", status=2).stderr
    assert len(amended(FLUSHED_WEIGHTS, flags=f"--branch {run.out} --steps 12").log) == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("{sites: h.0.*}", "--amend takes a JSON object"),
        ("[1]", "--amend takes a JSON object"),
        ('{"sites": "*"}', '--amend, rule 1: it needs a "format"'),
        ('{"rules": 3}', '"rules" must be a list'),
        ('{"rules": 3} {"sites": "*", "format": "fp16"}', '"rules" must be a list'),
        ('{"optimizer": 1} {"optimizer": {"weights": "bf16"}}', "must be a JSON object"),
        ('{"lr": 1}', 'unknown key "lr"'),
    ],
)
def test_a_bad_amendment_is_refused(refused, change, cause):
    assert cause in refused("--amend", change)
