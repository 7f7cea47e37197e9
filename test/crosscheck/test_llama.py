"""Llama, Qwen2 and Qwen3 train as they do in transformers."""

import pytest
import torch
from safetensors.torch import load_file

from program import execute, first_gradients
from saved_by_transformers import BATCH, load, loss_of, random_model, token_file

LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama": ("llama", {}),
    "llama3": (
        "llama",
        {
            "tie_word_embeddings": True,
            "head_dim": 20,
            "rope_parameters": LLAMA3 | {"rope_theta": 500.0, "original_max_position_embeddings": 32},
        },
    ),
    "llama with biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "pad_token_id": 5, "num_key_value_heads": 4},
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "qwen3": ("qwen3", {"head_dim": 16, "rms_norm_eps": 1e-3}),
}
STEPS = 8


@pytest.fixture(params=MODELS)
def model(request, tmp_path):
    model_type, options = MODELS[request.param]
    made = random_model(model_type, **options)
    made.save_pretrained(tmp_path / "source")
    return made


def fine_tune(tmp_path, flags):
    fixed = (
        f"--batch {BATCH} --lr 1e-3 --decay all --data-order sequential --val-fraction 0 --overwrite {flags}"
    )
    out = tmp_path / "run"
    return execute(["--init", tmp_path / "source", *token_file(tmp_path), *fixed.split(), "--out", out], out)


def test_fp32_losses_follow_adamw_and_the_export_is_the_trained_model(model, tmp_path):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    for step in range(STEPS):
        loss = loss_of(model, step * BATCH, BATCH)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    run = fine_tune(tmp_path, f"--recipe fp32 --steps {STEPS}")
    assert run.column("loss") == pytest.approx(losses, abs=1e-5)
    execute(["export", "--model", run.out, "--out", tmp_path / "export"], None)
    assert loss_of(load(tmp_path / "export")).item() == pytest.approx(loss_of(model).item(), abs=1e-5)
    assert (
        load_file(tmp_path / "export/model.safetensors").keys()
        == load_file(tmp_path / "source/model.safetensors").keys()
    )


def our_name(name):
    for theirs, ours in {
        "model.layers": "h",
        "self_attn": "attn",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "model.norm": "ln_f",
        "model.embed_tokens": "wte",
    }.items():
        name = name.replace(theirs, ours)
    return name


@pytest.mark.parametrize(("recipe", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_16_bit_gradients_follow_autocast(model, tmp_path, recipe, dtype):
    """Ours are as far from fp32's as autocast's are. They are nearer to autocast's, since most roundings are the same."""

    def gradient(enabled):
        model.zero_grad()
        with torch.autocast("cpu", dtype, enabled):
            loss = loss_of(model, 0, BATCH)
        loss.backward()
        return torch.cat([p.grad.flatten().double() for p in model.parameters()])

    exact, theirs = gradient(False), gradient(True)
    saved = first_gradients(fine_tune(tmp_path, f"--recipe {recipe} --steps 1"))
    ours = torch.cat([torch.tensor(saved[our_name(name)]).flatten() for name, _ in model.named_parameters()])
    error = (theirs - exact).norm()
    assert 0.8 < (ours - exact).norm() / error < 1.25
    assert (ours - theirs).norm() < error  # Unrelated roundings would be 1.4 times that apart.
