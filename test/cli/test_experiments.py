"""Each config in configs/experiments/ fails as the docs say, and its cure works.

The configs run on a small model and a made-up text, so the losses differ from those in the docs.
"""

import math
from statistics import fmean

import pytest

from program import ROOT, Result, execute

pytestmark = pytest.mark.release_only

SMALL = "--layers 2 --width 32 --heads 1 --context 16 --batch 4 --eval-every 0 --threads 1"


@pytest.fixture
def compare(tmp_path_factory, text):
    """Runs a config from the repository's root, as the docs do, and returns its runs by recipe."""

    def run(name, flags=""):
        out = tmp_path_factory.mktemp(name)
        arguments = f"compare --config configs/experiments/{name}.json {SMALL} {flags}".split()
        rows = execute([*arguments, "--data", text, "--out", out], out, cwd=ROOT).json("summary.json")["runs"]
        return {row["recipe"]: Result(0, "", "", ROOT / row["dir"]) for row in rows}

    return run


def kinds(run):
    return [alarm["kind"] for alarm in run.alarms]


def final_loss(run):
    return fmean(math.inf if loss is None else loss for loss in run.column("loss")[-50:])


def test_every_config_has_a_test_here_and_is_in_the_docs():
    docs = "".join(path.read_text() for path in ROOT.glob("docs/**/*.md"))
    names = [path.stem for path in ROOT.glob("configs/experiments/*.json")]
    assert names and all(f"test_{name}" in globals() and f"experiments/{name}.json" in docs for name in names)


def test_pure_fp16(compare):
    runs = compare("pure_fp16", "--steps 10")
    first, *later = runs["fp16_pure"].column("loss")
    assert first == pytest.approx(runs["fp32"].log[0]["loss"], abs=0.01)
    assert later == [None] * 9  # the log writes NaN as null
    assert kinds(runs["fp16_pure"])[0] == "optimizer_underflow" and not runs["fp32"].alarms

    # A larger epsilon only delays the failure, which needs a wider model. The cure is an optimizer in fp32.
    runs = compare("pure_fp16", "--width 64 --steps 150 --adam-eps 1e-4 --recipes fp32,fp16_pure,fp16_scaler")
    assert None not in runs["fp16_pure"].column("loss")[:10]
    assert kinds(runs["fp16_pure"])[0] == "optimizer_underflow"
    assert final_loss(runs["fp16_pure"]) > final_loss(runs["fp32"]) + 0.1
    assert final_loss(runs["fp16_scaler"]) == pytest.approx(final_loss(runs["fp32"]), abs=0.025)


def test_bf16_stagnation(compare):
    """The limits are those of the verdicts for one seed: `worse` above 0.1, and `ok` up to 0.025."""
    runs = compare("bf16_stagnation", "--steps 100")
    exact = final_loss(runs["fp32"])
    assert final_loss(runs["bf16_pure"]) > exact + 0.1 and kinds(runs["bf16_pure"]) == ["stagnation"]
    for cure in ("bf16", "bf16_sr", "bf16_kahan"):
        assert final_loss(runs[cure]) == pytest.approx(exact, abs=0.025) and not runs[cure].alarms


def test_attention_overflow(compare):
    runs = compare("attention_overflow", "--steps 12")
    broken = runs.pop("fp16_scores")
    assert broken.column("loss") == [None] * 12
    assert broken.column("loss_scale") == [65536 / 2**step for step in range(12)]
    assert (broken.alarms[0]["kind"], broken.alarms[0]["tensor"]) == ("overflow_forward", "h.0.attn.scores")
    assert runs.keys() == {"fp32", "bf16_scores"}
    assert not any(skipped for run in runs.values() for skipped in run.column("skipped"))

    cured = compare("attention_overflow", "--steps 12 --qk-norm")
    for run in cured.values():
        assert run.column("loss") == pytest.approx(cured["fp32"].column("loss"), abs=0.025)
        assert not run.alarms and run.log[-1]["loss"] < run.log[0]["loss"] - 0.3


def test_range_jump(compare):
    runs = compare("range_jump")

    def excess_loss(recipe, step):
        return runs[recipe].log[step - 1]["loss"] - runs["fp32"].log[step - 1]["loss"]

    usual = max(abs(excess_loss("fp8", step)) for step in range(130, 150))
    assert excess_loss("fp8", 150) > 3 * usual
    assert abs(excess_loss("fp8_current", 150)) < excess_loss("fp8", 150) / 3
    assert [(alarm["kind"], alarm["step"]) for alarm in runs["fp8"].alarms] == [("saturation", 150)]
    assert not runs["fp8_current"].alarms and not runs["fp32"].alarms


def lr_sweeps(name, flags, text, out):
    arguments = f"compare --config configs/experiments/{name}.json --seeds 1 --threads 1 {flags}".split()
    return execute([*arguments, "--data", text, "--out", out], out, cwd=ROOT).json("summary.json")[
        "lr_sweeps"
    ]


def test_lr_sensitivity(text, tmp_path):
    flags = "--width 32 --context 16 --batch 8 --steps 150 --warmup 10"
    plain, with_norm = lr_sweeps("lr_sensitivity", flags, text, tmp_path / "out")
    assert with_norm["point"] == {"qk_norm": True}
    assert with_norm["lr_sensitivity"] < plain["lr_sensitivity"]


def test_lr_by_recipe(text, tmp_path):
    flags = "--layers 1 --width 32 --context 8 --batch 4 --steps 12 --warmup 2 --eval-windows 8"
    judged = lr_sweeps("lr_by_recipe", flags, text, tmp_path / "out")
    assert len(judged) == 9 and all(row["largest_safe_lr"] >= row["best_lr"] > 1e-3 for row in judged)
