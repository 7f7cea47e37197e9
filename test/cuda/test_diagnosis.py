"""Alarms, traces and audits on the CUDA back end, simulated or real, beside the CPU's."""

import json

import pytest

from program import LOST_TAIL, execute, strict_json

ROUND = "--layers 1 --width 32 --heads 1 --context 16 --batch 2 --eval-every 0"


@pytest.mark.parametrize(
    "flags",
    [
        "--recipe fp16 --loss-shrink 1e-5 --steps 3",
        "--recipe fp16 --qk-init-gain 1e5 --steps 1",
        "--recipe fp8 --inject range@3 --steps 5",
        "--recipe bf16_pure --lr 3e-5 --steps 1",
        "--recipe fp16_static --inject spike@5 --steps 7",
    ],
)
def test_it_raises_the_cpu_s_alarms(train, flags):
    gpu, cpu = (train(f"{flags} --device", device, model=ROUND).alarms for device in ("cuda", "cpu"))
    assert cpu and [(a["kind"], a["step"]) for a in gpu] == [(a["kind"], a["step"]) for a in cpu]
    assert gpu[0]["tensor"] == cpu[0]["tensor"]
    assert gpu[0]["value"] == pytest.approx(cpu[0]["value"], rel=0.05)


def test_no_uncounted_step_is_queued_behind_one_that_underflows(train):
    flags = "--recipe fp16_scaler --loss-shrink 1e-5 --backoff-factor 1e-5 --inject overflow@10 --steps 16"
    run = train(f"{flags} --count-every 12 --device cuda", model=ROUND)
    assert [(a["kind"], a["step"]) for a in run.alarms] == [("underflow", 14)]
    flushed = run.column("flushed_fraction")[10:]
    assert [share and share > 0.5 for share in flushed] == [None, True, True, True, None, None]


def test_it_measures_a_lost_tail_as_the_cpu_does(train, offset_gpt2):
    flags = f"{LOST_TAIL} --context 4 --batch 2 --loss-shrink 2e-4 --steps 8 --init"
    gpu, cpu = (train(flags, offset_gpt2, "--device", device, model="").alarms for device in ("cuda", "cpu"))
    assert [(a["step"], a["tensor"]) for a in gpu + cpu] == [(8, "lm_head.grad_output")] * 2


def test_a_probe_behind_a_queued_step_leaves_no_trace(train):
    flags = "--device cuda --recipe fp16 --inject overflow@5 --steps 7"
    assert train(flags, model=ROUND).outcome == train(f"{flags} --no-alarms", model=ROUND).outcome


@pytest.mark.parametrize("recipe", ["fp32", "fp8"])
def test_its_trace_is_the_cpu_s_and_changes_no_bit(train, recipe):
    flags = f"--recipe {recipe} --steps 4 --device"
    gpu, cpu = (train(flags, device, "--trace-every", 4, model=ROUND) for device in ("cuda", "cpu"))
    assert gpu.outcome == train(flags, "cuda", model=ROUND).outcome
    ours, theirs = gpu.trace[1], cpu.trace[1]
    assert ours.keys() == theirs.keys()
    for name, line in theirs.items():
        if name.endswith(".probs"):  # a GPU casts them before dividing by their sum
            assert ours[name]["amax"] == 1 and line["rms"] < ours[name]["rms"] < 1
        else:
            assert ours[name]["rms"] == pytest.approx(line["rms"], rel=0.03), name
        assert sum(ours[name]["histogram"].values()) == pytest.approx(
            sum(line["histogram"].values()), rel=0.04
        )


@pytest.mark.parametrize("matmul", ["forward", "grad_input", "grad_weight"])
def test_fp8_in_one_matmul_follows_the_cpu(train, tmp_path, matmul):
    rule = {"sites": "*", "format": "e4m3", "scaling": "current", "matmuls": [matmul]}
    (tmp_path / "one.json").write_text(json.dumps({"base": "bf16", "rules": [rule]}))
    gpu, cpu = (
        train("--recipe one.json --steps 2 --device", device, model=ROUND) for device in ("cuda", "cpu")
    )
    assert gpu.column("loss") == pytest.approx(cpu.column("loss"), abs=0.01)
    assert gpu.column("grad_norm") == pytest.approx(cpu.column("grad_norm"), rel=0.01)


def test_its_audit_is_the_cpu_s(train):
    model = train("--device cpu --layers 1 --width 8 --heads 1 --context 4 --batch 2")
    flags = [
        "audit",
        "--model",
        model.out,
        "--recipe",
        "bf16",
        "--batches",
        1,
        "--no-rank-sites",
        "--json",
        "--device",
    ]
    gpu, cpu = (
        strict_json(execute([*flags, device], None).stdout)["recipes"][0] for device in ("cuda", "cpu")
    )
    assert gpu["window"] == cpu["window"]
    assert gpu["relative_error"] == pytest.approx(cpu["relative_error"], rel=0.3)


@pytest.mark.parametrize("flags", ["--recipe fp8 --head tied", "--recipe bf16_kahan --arch llama"])
def test_trials_find_the_cpu_s_harm_and_leave_no_trace(train, flags):
    """Step 11 is not counted, so it reads the working copies whose memory the trials have borrowed."""
    rule = '{"sites":"h.*.weight","format":"e2m1"}'
    model = "--layers 2 --width 32 --heads 1 --context 16 --batch 4"
    flags = f"{flags} --amend {rule} --inject overflow@8-9 --steps 11 --eval-every 0 --device"
    gpu, cpu = (train(flags, device, model=model) for device in ("cuda", "cpu"))
    (ours,), (theirs,) = gpu.alarms, cpu.alarms
    assert (ours["kind"], ours["step"], ours["remedy"]) == ("update_error", 10, theirs["remedy"])
    assert ours["value"] == pytest.approx(theirs["value"], abs=0.02)
    assert gpu.outcome == train(flags, "cuda", "--no-alarms", model=model).outcome
