"""`train_gpt audit`."""

import json
import shutil

import pytest

from program import answer, execute, strict_json

SMALL = "--layers 1 --width 36 --heads 3 --context 17 --batch 5"


@pytest.fixture
def model(train):
    return train("--steps 20 --recipe fp32", model=SMALL)


@pytest.fixture
def audit(model, tmp_path):
    def run(flags, status=0):
        done = execute(
            ["audit", "--model", model.out, "--batches", 2, *flags.split()], None, status, cwd=tmp_path
        )
        return done.stderr if status else strict_json(done.stdout) if "--json" in flags else done.stdout

    return run


def test_errors_follow_the_precision_and_the_loss_is_training_s(audit, train, model):
    report = audit("--recipes fp32,fp16,bf16,fp8,mxfp4 --no-rank-sites --json")
    errors = [recipe["relative_error"] for recipe in report["recipes"]]
    assert errors[0] == 0 and all(3 * smaller < larger for smaller, larger in zip(errors, errors[1:]))
    for recipe in report["recipes"][1:]:
        assert len(recipe["gradients"]) == 18 and "sites" not in recipe
        for row in [recipe, *recipe["gradients"]]:
            assert 0 < 1 - row["cosine"] ** 2 <= row["relative_error"] ** 2 * (1 + 1e-6)
    frozen = train("--recipe fp8_current --lr 0 --steps 2 --init", model.out, model=SMALL)
    (current,) = audit("--recipes fp8_current --no-rank-sites --json")["recipes"]
    assert current["loss"] == pytest.approx(sum(frozen.column("loss")) / 2, abs=1e-12)


@pytest.mark.parametrize("site", ["h.0.mlp.c_proj.input", "h.0.attn.grad_scores", "lm_head.accumulator"])
def test_the_ranking_finds_the_one_coarse_site(audit, tmp_path, site):
    (tmp_path / "one.json").write_text(
        json.dumps({"base": "bf16", "rules": [{"sites": site, "format": "e8m1"}]})
    )
    (recipe,) = audit("--recipes one.json --batches 1 --json")["recipes"]
    worst, second = recipe["sites"][:2]
    assert (worst["tensor"], worst["format"]) == (site, "e8m1")
    assert worst["relative_error"] == pytest.approx(recipe["relative_error"], rel=0.3)
    assert worst["relative_error"] > 3 * second["relative_error"] > 0


def test_the_sites_errors_add_up_even_with_a_hadamard_transform(audit):
    (recipe,) = audit("--recipe nvfp4 --batches 1 --json")["recipes"]
    total = sum(site["relative_error"] ** 2 for site in recipe["sites"]) ** 0.5
    assert total == pytest.approx(recipe["relative_error"], rel=0.25)


def test_the_window_holds_in_training(audit, train, model):
    fp16, bf16 = audit("--recipes fp16,bf16 --loss-shrink 0.1 --no-rank-sites --json")["recipes"]
    assert bf16["window"] == {"min": 2**-14, "max": 2**40}
    low, high = fp16["window"]["min"], fp16["window"]["max"]
    states = {point["loss_scale"]: point["state"] for point in fp16["scales"]}
    assert [states[scale] for scale in (low / 2, low, high, high * 2)] == [
        "underflow",
        "safe",
        "safe",
        "overflow",
    ]

    def alarms_at(scale):
        flags = f"--recipe fp16_static --loss-shrink 0.1 --steps 20 --loss-scale {scale} --init"
        return [alarm["kind"] for alarm in train(flags, model.out, model=SMALL).alarms]

    assert alarms_at(low * 4) == alarms_at(high / 4) == []
    assert (alarms_at(low / 32), alarms_at(high * 4)) == (["underflow"], ["overflow_backward"])


def test_the_window_leaves_out_a_scale_that_loses_a_harmful_tail(gpt2, offset_gpt2, text):
    flags = ["--data", text, "--recipes", "fp16", "--batch", 4, "--batches", 1, "--no-rank-sites"]
    plain, offset = (
        answer("audit", "--model", model, *flags)["recipes"][0] for model in (gpt2.folder, offset_gpt2)
    )
    assert offset["window"]["min"] > plain["window"]["min"]
    errors = [point["relative_error"] for point in offset["scales"] if point["state"] == "safe"]
    assert max(errors) < min(errors) + 0.2


def test_the_window_ends_where_a_saturating_cast_clips(audit, tmp_path):
    rule = {"sites": "h.*.grad_output", "format": "e5m2", "scaling": "none"}
    (tmp_path / "clips.json").write_text(json.dumps({"base": "bf16", "rules": [rule]}))
    (recipe,) = audit("--recipes clips.json --no-rank-sites --json")["recipes"]
    errors = {point["loss_scale"]: point["relative_error"] for point in recipe["scales"]}
    assert recipe["window"]["max"] < 2**30 and errors[recipe["window"]["max"]] < 0.1


def test_a_checkpoint_has_its_run_s_settings_and_last_scale(train):
    run = train("--recipe fp16_scaler --loss-shrink 1e-3 --loss-scale 1 --growth-interval 1", model=SMALL)
    flags = ["--batches", 1, "--no-rank-sites", "--json"]
    report = strict_json(execute(["audit", "--model", run.checkpoints[-1], *flags], None).stdout)
    assert (report["loss_shrink"], report["recipes"][0]["loss_scale"]) == (1e-3, 32)


def test_a_dynamic_scale_backs_off_and_a_fixed_one_overflows(audit):
    flags = "--recipes fp16_scaler,fp16_static --loss-scale 1073741824 --no-rank-sites"
    dynamic, fixed = audit(f"{flags} --json")["recipes"]
    assert dynamic["loss_scale"] == dynamic["window"]["max"] and dynamic["relative_error"] < 0.01
    assert fixed["overflows"] and fixed["relative_error"] is None
    table = audit(flags)
    assert "nan" not in table and "overflows" in table


def test_a_suggestion_keeps_to_its_budget_and_trains(audit, train, tmp_path):
    (whole,) = audit("--recipes mxfp4 --no-rank-sites --json")["recipes"]
    shares = []
    for factor in (0.4, 0.7, 1.01):
        budget = whole["relative_error"] * factor
        found = audit(f"--suggest s.json --overwrite --format e2m1 --budget {budget} --json")["suggestion"]
        (measured,) = audit("--recipes s.json --no-rank-sites --json")["recipes"]
        assert measured["relative_error"] == found["relative_error"] <= budget
        sizes = {"attn.c_attn": 3, "attn.c_proj": 1, "mlp.c_fc": 4, "mlp.c_proj": 4}
        rules = json.loads((tmp_path / "s.json").read_text())["rules"]
        work = sum(sizes[rule["sites"][4:-2]] * len(rule["matmuls"]) for rule in rules)
        assert found["work_share"] == pytest.approx(work / 36)
        shares.append(found["work_share"])
    assert 0 < shares[0] < shares[1] < shares[2] == 1
    assert train("--recipe s.json", model=SMALL).outcome == train("--recipe mxfp4", model=SMALL).outcome


def test_the_run_gives_the_defaults_even_after_a_move(train, tmp_path):
    (tmp_path / "mine.json").write_text('{"base": "fp16"}')
    run = train("--recipe mine.json --loss-shrink 0.25", model=SMALL)
    moved = shutil.move(run.out, tmp_path / "moved")
    before = sorted(path.name for path in moved.iterdir())
    table = execute(["audit", "--model", moved, "--batches", 1], None).stdout
    assert "loss shrink 0.25" in table and "mine: gradients" in table and "each site alone" in table
    assert sorted(path.name for path in moved.iterdir()) == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model nowhere", "nowhere"),
        ("--recipes fp9", "unknown recipe"),
        ("--format e2m1", "needs --suggest"),
        ("--suggest text.txt", "ends in .json"),
        ("--suggest run0/run.json", "--overwrite"),
        ("--suggest run0/run.json --overwrite", "not a recipe"),
        ("--suggest s.json --budget 1e-6", "below the"),
        ("--warmup 1", "belongs to `train_gpt train`"),
    ],
)
def test_mistakes(audit, tmp_path, flags, cause):
    assert cause in audit(flags, status=2).splitlines()[-1]
    assert not list(tmp_path.glob("s.json*"))


def test_the_update_shows_what_the_gradient_does_not(audit):
    flags = "--recipes fp32,fp16_pure,bf16,bf16_pure,bf16_sr --lr 1e-5 --no-rank-sites"
    fp32, half, bf16, pure, stochastic = audit(f"{flags} --json")["recipes"]
    assert (fp32["update_error"], fp32["update_share"]) == (0, 1)
    assert half["relative_error"] < bf16["relative_error"] and half["update_overflows"]
    assert half["update_error"] is None and "not finite" in audit(flags)
    assert bf16["update_error"] < 0.1 and not bf16["update_overflows"]
    assert pure["update_share"] < 0.1 < 0.9 < pure["update_error"]
    assert stochastic["update_share"] == pytest.approx(1, abs=0.2)
    assert stochastic["update_error"] > 1


def test_a_suggestion_in_nvfp4_has_that_recipe_s_casts(audit, train):
    assert "--format must be one of" in audit("--suggest s.json --format e3m2", status=2)
    found = audit("--suggest s.json --format nvfp4 --budget 1 --json")["suggestion"]
    assert (found["format"], found["work_share"]) == ("nvfp4", 1)
    assert train("--recipe s.json", model=SMALL).outcome == train("--recipe nvfp4", model=SMALL).outcome
    some = audit(f"--suggest t.json --format nvfp4 --budget {found['relative_error'] / 2} --json")
    assert 0 < some["suggestion"]["work_share"] < 1
    assert "warning" not in train("--recipe t.json", model=SMALL).stderr


def test_a_suggestion_says_that_it_does_not_cover_a_deeper_model(audit, train):
    assert "it names this model's 1 layers" in audit("--suggest s.json")
    assert "covers only the first 1 of this model's 2 layers" in train("--recipe s.json").stderr
