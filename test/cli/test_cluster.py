"""A simulated cluster in every command. test_cluster_numpy.py checks the roundings themselves."""

import json

import pytest

from program import ALL_RECIPES, answer, refusal, resume

MODEL = "--layers 2 --width 24 --heads 4 --context 9 --batch 8"
LAYOUT = "--data-parallel 4 --tensor-parallel 2 --pipeline-parallel 2"
ROUNDED = f"{LAYOUT} --all-reduce ring --reduce-format e4m3 --tensor-format bf16 --pipeline-format e5m2"
FORWARD = {
    "h.0.attn.c_proj.partial",
    "h.1.attn.c_proj.partial",
    "h.0.mlp.c_proj.partial",
    "h.1.mlp.c_proj.partial",
}
BACKWARD = {f"h.{n}.{name}.grad_partial" for n in (0, 1) for name in ("attn.c_attn", "mlp.c_fc")}
FORMATS = {
    **dict.fromkeys(FORWARD | BACKWARD | {"lm_head.grad_partial"}, "bf16"),
    **dict.fromkeys(["h.1.ln_1.stage_input", "h.1.ln_1.grad_stage_input"], "e5m2"),
    "model.grad_parameters": "e4m3",
}


@pytest.fixture
def run(train):
    return lambda flags, **options: train(flags, model=MODEL, **options)


@pytest.mark.parametrize("arch", ["gpt2", "qwen3"])
def test_fp32_messages_change_only_the_order_of_sums(run, arch):
    flags = f"--arch {arch} --recipe fp32 --adam-eps 1e-4"
    plain, cluster = run(flags), run(f"{flags} {LAYOUT} --all-reduce ring --grad-accum 2 --logit-rows 4")
    for key in ("loss", "grad_norm"):
        assert cluster.column(key) == pytest.approx(plain.column(key), rel=1e-5)
    assert cluster.log[-1]["val_loss"] == pytest.approx(plain.log[-1]["val_loss"], rel=1e-5)


@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_exact_stages_change_no_bit(run, recipe):
    assert run(f"--recipe {recipe} --pipeline-parallel 2").outcome == run(f"--recipe {recipe}").outcome


@pytest.mark.parametrize("flags", ["--reduce-format bf16", "--reduce-format bf16 --zero-stage 1"])
def test_simulated_ranks_learn_the_bits_of_real_ones(run, flags):
    flags += " --recipe mxfp4 --grad-accum 2 --tensor-parallel 2 --tensor-format e4m3"
    assert run(f"{flags} --data-parallel 2").weights == run(flags, ranks=2).weights


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_every_recipe_resumes_recomputes_and_traces_to_the_same_bits(run, recipe):
    arch = ["gpt2", "llama"][ALL_RECIPES.index(recipe) % 2]
    flags = f"--recipe {recipe} --arch {arch} {ROUNDED} --grad-accum 2 --eval-every 0"
    whole = run(f"{flags} --steps 4")
    assert whole.weights != run(f"--recipe {recipe} --arch {arch} {LAYOUT} --grad-accum 2 --steps 4").weights
    resumed = resume(run(f"{flags} --steps 2"), "--steps 4 --recompute --trace-every 1 --threads 3")
    assert resumed.weights == whole.weights
    assert resumed.column("loss") == whole.column("loss")


@pytest.mark.parametrize("kind", ["direct", "ring"])
def test_a_trace_has_each_message_and_counts_each_rounding_once(run, kind):
    """The recipe's pattern `*` would make the messages fp16."""
    flags = "--recipe fp16 --steps 1 --trace-every 1"
    plain, cluster = (
        run(f"{flags} --grad-accum 4").trace[1],
        run(f"{flags} {ROUNDED} --all-reduce {kind}").trace[1],
    )
    assert {name: line["format"] for name, line in cluster.items() if name not in plain} == FORMATS
    for name, line in cluster.items():
        seen = sum(line["histogram"].values())
        assert seen <= line["count"], name
        assert name not in FORMATS or seen > 0.8 * line["count"], name
        assert name in FORMATS or line["count"] == plain[name]["count"], name


@pytest.mark.parametrize(
    ("flags", "kind", "tensor", "flag"),
    [
        ("--data-parallel 4 --loss-shrink 1e-7", "underflow", "model.grad_parameters", "--reduce-format"),
        ("--loss-shrink 1e7", "overflow_backward", "model.grad_parameters", "--reduce-format"),
        (
            "--tensor-parallel 2 --loss-shrink 1e9",
            "overflow_backward",
            "lm_head.grad_partial",
            "--tensor-format",
        ),
        (
            "--pipeline-parallel 2 --loss-shrink 1e-6",
            "underflow",
            "h.1.ln_1.grad_stage_input",
            "--pipeline-format",
        ),
        (
            "--pipeline-parallel 2 --embed-gain 1e6",
            "overflow_forward",
            "h.1.ln_1.stage_input",
            "--pipeline-format",
        ),
    ],
)
def test_an_alarm_names_the_message_and_its_flag_cures_it(run, flags, kind, tensor, flag):
    flags += " --recipe bf16 --adam-eps 1e-20"
    alarm = run(f"{flags} {flag} fp16").events(kind)[0]
    assert alarm["tensor"] == tensor
    assert f"{flag} bf16" in alarm["remedy"]
    assert not run(f"{flags} {flag} bf16").events(kind)


def test_an_infinity_that_an_fp8_message_clips_still_skips_the_step(run):
    flags = "--recipe fp16_scaler --data-parallel 2 --loss-scale 1e6 --steps 8"
    exact, clipped = run(flags), run(f"{flags} --reduce-format e4m3 --count-every 100")
    assert set(exact.column("skipped")) == {True, False}
    assert clipped.column("skipped") == exact.column("skipped")


def test_an_audit_takes_the_layout_of_the_run_and_ranks_its_messages(run):
    folder = run(f"--recipe fp32 {ROUNDED}").out
    (report,) = answer("audit", "--model", folder, "--recipe", "fp32", "--batches", 1)["recipes"]
    assert {row["tensor"]: row["format"] for row in report["sites"]} == FORMATS
    alone = {row["tensor"]: row["relative_error"] for row in report["sites"]}
    assert 0 < alone["h.0.mlp.c_proj.partial"] < 0.1 * alone["model.grad_parameters"]
    assert sum(e**2 for e in alone.values()) ** 0.5 == pytest.approx(report["relative_error"], rel=0.2)


def test_an_audit_sees_the_rounding_of_a_single_rank(small_models):
    flags = ["--recipe", "fp32", "--reduce-format", "bf16", "--batches", 1]
    (report,) = answer("audit", "--model", small_models[0], *flags)["recipes"]
    assert 2**-10 < report["relative_error"] < 2**-8


def test_a_sweep_varies_the_ranks(run):
    flags = "--reduce-format bf16 --all-reduce ring"
    swept = run(f"{flags} --recipes fp32 --shrinks 1 --sweep data_parallel=1,2,8", command="compare")
    weights = {
        json.loads(path.read_text())["data_parallel"]: path.with_name("model.safetensors").read_bytes()
        for path in swept.out.glob("*/run.json")
    }
    assert len(set(weights.values())) == 3
    assert weights[8] == run(f"{flags} --recipe fp32 --data-parallel 8").weights


def test_memory_does_not_grow_with_the_ranks():
    def memory(ranks):
        flags = f"{MODEL} {ROUNDED} --data-parallel {ranks} --batch {ranks} --seconds 0 --matmul-size 16"
        return answer("bench", "--recipes", "bf16", *flags.split())["recipes"][0]["memory_bytes"]

    tokens_and_their_order = 3 * 4 * 9
    assert memory(64) - memory(2) <= 62 * tokens_and_their_order + 256


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data-parallel 3", "--data-parallel 3 does not divide the 8 sequences of --batch"),
        ("--tensor-parallel 3", "--tensor-parallel 3 does not divide the 4 heads"),
        ("--tensor-parallel 4 --arch llama --kv-heads 2", "does not divide the 2 key-value heads"),
        ("--tensor-parallel 4 --arch llama --mlp-width 30", "does not divide the 30 columns of the MLP"),
        ("--tensor-parallel 32 --heads 32 --width 32", "is more ranks than the head's"),
        ("--pipeline-parallel 4", "--pipeline-parallel 4 does not divide the 2 layers"),
        ("--tensor-format bf16", "--tensor-format needs --tensor-parallel"),
        ("--pipeline-format bf16", "--pipeline-format needs --pipeline-parallel"),
        (
            "--all-reduce ring --pipeline-parallel 2",
            "--all-reduce needs --data-parallel or --tensor-parallel",
        ),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(refused, flags, cause):
    assert cause in refused(flags, model=MODEL)
    if "divide" in cause:
        assert cause in refusal("bench", *MODEL.split(), *flags.split())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data-parallel 2", "mpirun has started real ones"),
        ("--reduce-format e4m3", "simulate --reduce-format e4m3 in one process, with --data-parallel 2"),
        ("--tensor-parallel 2 --all-reduce ring", "simulate --all-reduce ring in one process"),
    ],
)
def test_mpirun_refuses_what_only_one_process_simulates(run, flags, cause):
    assert cause in run(flags, ranks=2, status=2).stderr
