"""compare's --baseline and --sweep."""

import json
import math
import shutil
from statistics import fmean

import pytest

from program import ROOT, Result, execute


@pytest.fixture
def compare(train):
    return lambda flags, *more, **options: train(f"--shrinks 1 {flags}", *more, command="compare", **options)


def rows_of(result):
    return result.json("summary.json")["runs"]


def run_of(row):
    return Result(0, "", "", ROOT / row["dir"])


@pytest.mark.parametrize(
    ("flags", "recipes"),
    [
        ("--recipes fp8,bf16 --baseline BF16", ["fp8", "bf16"]),
        ("--recipes fp8,fp32 --baseline bf16", ["bf16", "fp8", "fp32"]),
        ("--recipe fp8 --baseline bf16", ["bf16", "fp8"]),
    ],
)
def test_the_gaps_are_to_the_baseline(compare, flags, recipes):
    result = compare(flags)
    rows = {row["recipe"]: row for row in rows_of(result)}
    assert list(rows) == recipes and result.json("summary.json")["baseline"] == "bf16"
    assert rows["fp8"]["gap"] == pytest.approx(rows["fp8"]["final_loss"] - rows["bf16"]["final_loss"])
    assert rows["bf16"]["gap"] == 0 and "The gaps are to bf16." in result.stdout


def test_the_baseline_is_fp32_or_none_or_a_file(compare):
    assert compare("--recipe bf16").json("summary.json")["baseline"] == "fp32"
    without = compare("--recipes bf16,fp8")
    assert without.json("summary.json")["baseline"] is None and "--baseline RECIPE" in without.stdout
    assert [row["gap"] for row in rows_of(without)] == [None, None]
    file = ROOT / "configs/recipes/bf16_scores.json"
    for flags in (f"--recipes fp8 --baseline {file}", f"--recipes {file},fp8 --baseline bf16_scores"):
        assert compare(flags).json("summary.json")["baseline"] == "bf16_scores"


def test_each_run_is_the_train_command_s_and_pairs_at_its_point_and_seed(compare, train):
    result = compare("--recipe fp8 --seeds 2 --schedule cosine --sweep lr=1e-2,1e-3 --sweep arch=gpt2,llama")
    rows = rows_of(result)
    assert result.json("summary.json")["sweep"] == {"lr": [0.01, 0.001], "arch": ["gpt2", "llama"]}
    assert len({row["dir"] for row in rows}) == 16
    for baseline, row in zip(rows[::2], rows[1::2], strict=True):
        assert (baseline["point"], baseline["seed"]) == (row["point"], row["seed"])
        assert row["gap"] == pytest.approx(row["final_loss"] - baseline["final_loss"])
    alone = train("--recipe fp8 --schedule cosine --lr 1e-3 --arch llama --seed 1")
    assert run_of(rows[-1]).outcome == alone.outcome


@pytest.mark.parametrize(
    ("sweep", "values"),
    [
        ("qk-norm=false,on", [False, True]),
        ("context=8,12", [8, 12]),
        ("steps=2,3", [2, 3]),
        ("optimizer=adamw,muon", ["adamw", "muon"]),
        ("inject=,overflow@2/0", ["", "overflow@2/0"]),
    ],
)
def test_any_kind_of_setting_can_be_swept(text, tmp_path, sweep, values):
    key = sweep.partition("=")[0].replace("-", "_")
    config = {"layers": 1, "width": 16, "heads": 2, "context": 8, "batch": 2, "steps": 3}
    model = " ".join(f"--{name} {value}" for name, value in config.items() if name != key)
    arguments = ["compare", "--recipes=fp32", "--shrinks=1", "--sweep", sweep, *model.split()]
    rows = rows_of(execute([*arguments, "--data", text, "--out", tmp_path / "out"], tmp_path / "out"))
    assert [row["point"] for row in rows] == [{key: value} for value in values]
    assert run_of(rows[1]).json("run.json")[key] == values[1]
    assert run_of(rows[0]).weights != run_of(rows[1]).weights


def test_the_sensitivity_is_the_mean_excess_with_a_diverged_run_at_its_first_loss(compare):
    result = compare("--recipes fp32 --steps 12 --seeds 2 --sweep lr=30,1e-3,2e-2,1e-2")
    rows, (judged,) = rows_of(result), result.json("summary.json")["lr_sweeps"]
    assert [row["verdict"] for row in rows[:2]] == ["diverged"] * 2
    losses = [row["first_loss"] for row in rows[:2]] + [row["val_loss"] for row in rows[2:]]
    means = [fmean(losses[i : i + 2]) for i in range(0, 8, 2)]
    assert judged["best_loss"] == pytest.approx(min(means))
    assert judged["best_lr"] == [30, 1e-3, 2e-2, 1e-2][means.index(min(means))]
    assert judged["lr_sensitivity"] == pytest.approx(fmean(means) - min(means))
    assert fmean(judged["interval"]) == pytest.approx(judged["lr_sensitivity"])
    assert judged["largest_safe_lr"] == 2e-2
    assert result.stdout.splitlines()[-3].split()[3:7] == ["0.001", "0.01", "0.02", "30"]


def test_from_trained_weights_a_worse_rate_counts_as_worse(compare, train):
    start = train("--steps 150 --eval-every 0 --lr 0.01").out
    for flags in (f"--init {start} --steps 12", f"--branch {start} --steps 162 --eval-every 162"):
        result = compare(f"--recipes bf16 --sweep lr=1e-4,0.05,1 {flags}")
        good, worse, ruined = rows_of(result)
        assert worse["counted_loss"] == worse["val_loss"] > good["counted_loss"] + 0.1
        assert ruined["counted_loss"] == pytest.approx(math.log(result.json("compare.json")["vocab_size"]))
        assert result.json("summary.json")["lr_sweeps"][0]["largest_safe_lr"] == 1e-4


def test_a_finished_comparison_takes_another_baseline(compare):
    result = compare("--recipes bf16,fp8")
    again = execute(["compare", "--resume", result.out, "--baseline", "bf16"], result.out)
    assert rows_of(again)[0]["gap"] == 0 and "step 1/" not in again.stderr


def test_a_recipe_that_always_diverges_has_no_sensitivity(compare):
    (judged,) = compare("--recipes fp16_pure --sweep lr=1e-3,1e-2").json("summary.json")["lr_sweeps"]
    assert [judged[key] for key in ("best_lr", "lr_sensitivity", "largest_safe_lr")] == [None] * 3


def test_a_sweep_resumes_and_repeats_with_what_each_point_derives(compare, tmp_path):
    whole = compare("--recipes bf16 --schedule cosine --sweep lr=1e-2,1e-3 --sweep arch=gpt2,llama")
    want = [run_of(row).outcome for row in rows_of(whole)]
    for row in rows_of(whole)[1::2]:
        shutil.rmtree(row["dir"])
    resumed = execute(["compare", "--resume", whole.out], whole.out)
    repeated = execute(
        ["compare", "--config", whole.out / "compare.json", "--out", tmp_path / "b"], tmp_path / "b"
    )
    for result in (resumed, repeated):
        assert [run_of(row).outcome for row in rows_of(result)] == want
    assert "cannot change" in execute(["compare", "--resume", whole.out, "--sweep", "lr=1"], None, 2).stderr
    compare("--recipes bf16 --overwrite", out=whole.out)
    assert [path.name for path in whole.out.iterdir() if path.is_dir()] == ["bf16_shrink1_seed0"]


def test_a_flag_wins_over_a_config_s_sweep(compare, tmp_path):
    (tmp_path / "c.json").write_text(json.dumps({"sweep": ["lr=1e-3,1e-2", "warmup=0,2"]}))
    summary = compare("--recipes fp32 --config c.json --lr 0.02").json("summary.json")
    assert summary["sweep"] == {"warmup": [0, 2]}


def test_a_sweep_works_on_ranks(compare):
    flags = "--recipes fp32 --threads 1 --sweep lr=1e-3,1e-2"
    alone, together = ([row["final_loss"] for row in rows_of(compare(flags, ranks=n))] for n in (0, 2))
    assert together == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--sweep lr", "KEY=A,B"),
        ("--sweep lrr=1", "did you mean lr?"),
        ("--sweep lr=1,x", "must be a number, not 'x'"),
        ("--sweep lr=0.1,1e-1", "twice"),
        ("--sweep lr=1 --sweep lr=2", "twice"),
        ("--sweep lr=1,2 --lr 3", "not both"),
        ("--sweep qk_norm=maybe", "must be one of"),
        ("--sweep seed=1,2", "--seeds does"),
        ("--sweep out=a,b", "no setting of the training"),
        ("--sweep grad_accum=1,9", "at grad_accum 9: --grad-accum 9 is more parts"),
        ("--sweep cooldown=1,2", "needs --schedule wsd"),
        (
            " ".join(f"--sweep {key}=1,2,3,4,5,6" for key in ("lr", "warmup", "z_loss", "grad_clip")),
            "1024 points",
        ),
        ("--baseline bf17", "no built-in recipe"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(refused, flags, cause):
    assert cause in refused(flags, command="compare")


def test_one_seed_gives_no_verdict_after_a_spike_of_the_baseline(compare):
    result = compare("--recipe bf16 --steps 120 --lr 0.01 --inject spike@20")
    assert [row["verdict"] for row in rows_of(result)] == ["unclear", "unclear"]
    assert "Add --seeds 3" in result.stdout
