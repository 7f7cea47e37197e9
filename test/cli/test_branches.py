"""--branch goes on from another run's checkpoint, in any recipe."""

import itertools
import shutil

import pytest

from program import ROOT, execute, refusal, resume

PLAN = "--schedule cosine --decay-steps 6 --warmup 2 --eval-every 3 --checkpoint-every 3"
FILE = f"{ROOT}/configs/recipes/nvfp4_wide_ends.json"


@pytest.fixture
def branch(tmp_path):
    """Gives no flag but those of the test, so all else has to come from the run."""
    numbers = itertools.count()

    def run(start, flags="", command="train", **options):
        out = tmp_path / f"branch{next(numbers)}"
        return execute([command, "--branch", start, "--out", out, *flags.split()], out, **options)

    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tail(run, steps):
    log, weights = run.outcome
    return log[-steps:], weights


@pytest.mark.parametrize(
    "flags",
    [
        "--recipe fp16_scaler --growth-interval 2",
        "--recipe fp8",
        "--recipe bf16_kahan --optimizer muon",
        "--recipe bf16_adam8 --data-order sequential",
        f"--recipe {FILE} --layers 4",
    ],
)
def test_the_same_recipe_equals_the_unbroken_run_and_leaves_it_alone(train, branch, flags):
    whole = train(f"{PLAN} {flags}")
    before = contents(whole.out)
    again = branch(whole.checkpoints[0])
    assert again.outcome == tail(whole, 3)
    assert contents(whole.out) == before
    assert again.json("run.json")["about"]["branched_after"] == 3 and "warning" not in again.stderr


@pytest.mark.parametrize(
    ("first", "second"),
    [("nvfp4", "bf16"), ("bf16", "fp8"), ("fp16_scaler", "bf16_kahan"), ("bf16_adam8", "fp16_scaler")],
)
def test_another_recipe_keeps_the_moments_the_schedule_and_the_batches(train, branch, first, second):
    whole = train(f"{PLAN} --recipe {first}")
    other = branch(whole.checkpoints[0], f"--recipe {second}")
    assert other.column("lr") == whole.column("lr")[3:]
    assert other.column("loss") == pytest.approx(whole.column("loss")[3:], abs=0.02)
    assert other.column("loss") != whole.column("loss")[3:]
    assert other.column("loss_scale") == [65536 if second == "fp16_scaler" else 1] * 3
    assert not other.alarms


def test_a_new_loss_scale_replaces_the_run_s(train, branch):
    run = train(f"{PLAN} --recipe fp16_scaler --steps 3")
    assert branch(run.out, "--steps 4 --loss-scale 512").column("loss_scale") == [512]


def test_another_rate_scales_the_whole_schedule(train, branch):
    run = train(f"{PLAN} --min-lr 6e-4")
    assert branch(run.checkpoints[0], "--lr 3e-5").column("lr") == pytest.approx(
        [lr / 100 for lr in run.column("lr")[3:]]
    )
    swept = branch(run.checkpoints[0], "--recipes bf16 --sweep lr=3e-5,3e-3", command="compare")
    shutil.rmtree(swept.out / "bf16_shrink1_seed0_lr=3e-05")
    execute(["compare", "--resume", swept.out], swept.out)
    assert swept.json("bf16_shrink1_seed0_lr=3e-05/run.json")["min_lr"] == pytest.approx(6e-6)


def test_going_on_after_a_cooldown_warns(train, branch):
    run = train("--schedule wsd --cooldown 2 --checkpoint-every 3")
    assert "rises again" not in branch(run.checkpoints[0], "--steps 9").stderr
    assert "rises again" in resume(run, "--steps 9").stderr


def test_fresh_delayed_scales_agree_between_ranks(train, branch):
    run = train(f"{PLAN} --steps 3")
    alone, together = (branch(run.out, "--steps 5 --recipe fp8", ranks=ranks) for ranks in (0, 2))
    assert together.log[0]["loss"] == pytest.approx(alone.log[0]["loss"], abs=1e-5)


def test_a_branch_resumes_without_its_run_or_from_its_start(train, branch):
    run = train(f"{PLAN} --steps 3")
    whole = branch(run.out, "--steps 9 --recipe fp8")
    unsaved = branch(run.out, "--steps 6 --recipe fp8 --checkpoint-every 0")
    part = branch(run.out, "--steps 6 --recipe fp8")
    resume(run, "--steps 6")  # Its latest checkpoint is now another.
    assert resume(unsaved, "--steps 9").outcome == whole.outcome
    shutil.rmtree(run.out)
    resumed = resume(part, "--steps 9")
    assert resumed.outcome == whole.outcome and "warning" not in resumed.stderr + resume(part).stderr


def test_a_branch_s_record_repeats_it(train, branch, tmp_path):
    first = branch(train(PLAN).checkpoints[0], "--recipe fp8")
    again = execute(["--config", first.out / "run.json", "--out", tmp_path / "again"], tmp_path / "again")
    assert again.outcome == first.outcome


def test_a_comparison_asks_whether_others_spike_there_too(train, branch):
    run = train(f"{PLAN} --recipe mxfp8 --inject spike@5")
    compared = branch(run.checkpoints[0], "--recipes bf16,mxfp8 --baseline bf16 --seeds 2", command="compare")
    rows = compared.json("summary.json")["runs"]
    assert [(row["recipe"], row["seed"], row["steps"]) for row in rows] == [
        (recipe, seed, 3) for seed in (0, 1) for recipe in ("bf16", "mxfp8")
    ]
    assert all("spike" in [alarm["kind"] for alarm in row["alarms"]] for row in rows)
    assert (compared.out / "mxfp8_shrink1_seed0/model.safetensors").read_bytes() == run.weights
    shutil.rmtree(run.out)
    more = execute(["compare", "--resume", compared.out, "--seeds", 3], compared.out)
    assert len(more.json("summary.json")["runs"]) == 6 and "damaged" not in more.stderr


def test_a_comparison_includes_the_run_s_recipe_unless_others_are_named(train, branch):
    rows = branch(train(f"{PLAN} --recipe mxfp8").out, "--steps 7", command="compare").json("summary.json")
    assert [row["recipe"] for row in rows["runs"]] == ["mxfp8", "fp32", "fp16", "fp16_scaler", "bf16", "fp8"]


def test_what_a_branch_cannot_do_is_refused(train, text, tmp_path):
    run, unsaved = train(PLAN), train("--checkpoint-every 0")
    start = ["--out", tmp_path / "new", "--branch", run.checkpoints[0]]
    assert "raise --steps" in refusal(*start[:-1], run.out)
    assert "no whole checkpoint" in refusal(*start[:-1], unsaved.out)
    assert "is not a checkpoint" in refusal(*start[:-1], run.out / "model.safetensors")
    assert "no such run" in refusal(*start[:-1], tmp_path / "absent")
    assert "a branch cannot change it" in refusal(*start, "--batch", 7)
    assert "a branch cannot change it" in refusal("compare", *start, "--sweep", "width=36,72")
    assert "takes no other" in refusal("compare", *start, "--shrinks", "1,0.5")
    assert "not both" in refusal(*start, "--init", run.out)
    assert "not both" in refusal("--resume", unsaved.out, *start[2:])
    assert "would delete the checkpoint" in refusal(*start, "--out", run.out, "--overwrite")
    text.write_text(text.read_text()[::-1])
    assert "give --data again" in refusal(*start)
    assert not (tmp_path / "new").exists() and len(run.checkpoints) == 2
