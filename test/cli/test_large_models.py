"""The presets, and what keeps a large model's memory down."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file

from program import ROOT, resume

SMALL_GPT2 = "--preset gpt2 --layers 2 --width 48 --heads 3 --context 17 --vocab-size 300"


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [("gpt2", 124439808), ("gpt2-medium", 354823168), ("gpt2-large", 774030080), ("gpt2-xl", 1557611200)],
)
def test_the_presets_have_gpt_2_s_sizes(refused, preset, parameters):
    assert f"a model of {parameters} parameters" in refused(f"--preset {preset} --batch 1000000", model="")


def test_a_preset_starts_and_schedules_as_gpt_2(train, refused):
    first = load_file(train(f"{SMALL_GPT2} --lr 0 --steps 1", model="").out / "model.safetensors")
    for name, tensor in first.items():
        if tensor.ndim == 2:
            assert tensor.std() == pytest.approx(0.01 if "c_proj" in name else 0.02, rel=0.1), name
        else:
            assert (tensor == ("ln_" in name and "weight" in name)).all(), name
    run = train(f"{SMALL_GPT2} --steps 40 --checkpoint-every 30", model="")
    assert [run.log[step - 1]["lr"] for step in (1, 2, 21, 40)] == pytest.approx([3e-4, 6e-4, 3.3e-4, 6e-5])
    want = run.outcome
    assert train("--steps 40 --config", run.out / "run.json", model="").outcome == want
    run.checkpoints[-1].unlink()
    (run.out / "model.safetensors").unlink()
    assert resume(run).outcome == want
    assert "give one" in refused("--preset gpt2 --init", run.out, model="")


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [("--recipe fp32", 0), ("--recipe bf16_adam8", 0), ("--recipe fp32 --zero-stage 1", 3)],
)
def test_only_matrices_decay(train, flags, ranks):
    """With a huge epsilon, the decay is all that moves a weight."""
    flags += " --steps 1 --adam-eps 1e30 --lr 0.5 --decay matrices --weight-decay"
    kept, decayed = (
        load_file(train(flags, decay, ranks=ranks * decay).out / "model.safetensors") for decay in (0, 1)
    )
    for name, tensor in kept.items():
        np.testing.assert_allclose(decayed[name], tensor / (2 if tensor.ndim == 2 else 1), atol=1e-20)


@pytest.mark.parametrize(
    "flags",
    [
        "--recipe fp32 --qk-norm",
        "--recipe fp16 --loss-shrink 1e-4 --grad-accum 2",
        "--recipe fp8 --inject range@3",
        "--recipe bf16_pure --head tied",
        f"--recipe {ROOT}/configs/recipes/nvfp4_wide_ends.json",
    ],
)
def test_recomputing_changes_no_bit_and_no_count(train, flags):
    flags = f"{flags} --layers 4 --steps 4 --trace-every 4"
    kept, recomputed = train(flags), train(f"{flags} --recompute")
    assert (recomputed.outcome, recomputed.trace) == (kept.outcome, kept.trace)


def test_recomputing_under_ranks(train):
    flags = "--recipe fp8_current --layers 3 --steps 3"
    assert train(f"{flags} --recompute", ranks=2).outcome == train(flags, ranks=2).outcome


@pytest.mark.parametrize(("recipe", "tolerance"), [("fp32", 1e-5), ("bf16", 2e-3), ("head.json", 0.02)])
def test_logits_in_chunks_train_alike(train, tmp_path, recipe, tolerance):
    (tmp_path / "head.json").write_text(
        '{"rules": [{"sites": "lm_head.*", "format": "e4m3", "scaling": "block"}]}'
    )
    whole, chunked = (
        train(f"--recipe {recipe} --head tied --weight-init gpt2 --logit-rows {rows}") for rows in (0, 13)
    )
    assert chunked.column("loss") == pytest.approx(whole.column("loss"), abs=tolerance)
    assert chunked.column("grad_norm") == pytest.approx(whole.column("grad_norm"), rel=5 * tolerance)


def planned_bytes(refused, flags):
    return int(
        re.search(
            r"needs (\d+) bytes", refused(f"--preset gpt2 --recipe fp32 --batch 10000 {flags}", model="")
        )[1]
    )


def test_the_memory_that_they_save(refused):
    tokens, usual = 10000 * 1024, planned_bytes(refused, "")
    assert planned_bytes(refused, "--recompute") < usual / 4
    assert planned_bytes(refused, f"--logit-rows {tokens}") - usual == pytest.approx(
        4 * 50257 * tokens, rel=1e-3
    )
