"""A folder means what it means to transformers, in each layout that it reads, and `export` returns it."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GPT2DoubleHeadsModel

from gpt2_folder import AWKWARD, write_folder
from program import execute, refusal
from saved_by_transformers import edit_config, load, loss_of, our_loss, random_model, token_file
from tokenizer_styles import our_ids

TYPES = ["gpt2", "llama", "qwen2", "qwen3"]
OLD_LAYOUT = {
    "rope_parameters": ...,
    "dtype": ...,
    "torch_dtype": "float32",
    "rope_theta": 300,
    "head_dim": ...,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def assert_means_the_same(folder):
    assert our_loss(folder) == pytest.approx(loss_of(load(folder)).item(), abs=2e-6)


def saved(tmp_path, model_type, **options):
    random_model(model_type, **options).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("model_type", TYPES)
@pytest.mark.parametrize(
    "layout", ["sharded", "bf16", "fp16", "without a head", "tied", "tied by the config alone"]
)
def test_each_layout(tmp_path, model_type, layout):
    model = random_model(model_type, tie_word_embeddings=layout in ("without a head", "tied"))
    model = model.to({"bf16": torch.bfloat16, "fp16": torch.float16}.get(layout, torch.float32))
    folder = tmp_path / "model"
    (model.base_model if layout == "without a head" else model).save_pretrained(
        folder, max_shard_size="30KB" if layout == "sharded" else "1GB"
    )
    assert (folder / "model.safetensors.index.json").exists() == (layout == "sharded")
    if layout == "tied by the config alone":
        edit_config(folder, tie_word_embeddings=True)
    assert_means_the_same(folder)
    execute(["export", "--model", folder, "--out", tmp_path / "export"], None)
    assert loss_of(load(tmp_path / "export")) == loss_of(load(folder))


@pytest.mark.parametrize(
    ("model_type", "options", "changes"),
    [
        ("gpt2", {"n_inner": 100, "layer_norm_epsilon": 0.01, "scale_attn_weights": False}, {}),
        ("gpt2", {"activation_function": "gelu", "reorder_and_upcast_attn": True}, {}),
        ("gpt2", {}, {"n_head": ..., "num_attention_heads": 2}),
        ("llama", {}, OLD_LAYOUT),
        ("llama", {}, OLD_LAYOUT | {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("llama", {}, OLD_LAYOUT | {"rope_scaling": {"type": "dynamic", "factor": 4.0}}),
        (
            "llama",
            {},
            OLD_LAYOUT
            | {"rope_scaling": LLAMA3 | {"rope_type": "llama3", "original_max_position_embeddings": 16}},
        ),
        ("llama", {}, {"rope_parameters": LLAMA3 | {"rope_type": "llama3", "rope_theta": 50.0}}),
        (
            "llama",
            {},
            {"rope_parameters": {"rope_type": "default"}, "rope_theta": 70.0, "rope_scaling": None},
        ),
        (
            "llama",
            {},
            {"rope_parameters": ..., "rms_norm_eps": ..., "tie_word_embeddings": ..., "hidden_act": "swish"},
        ),
        (
            "llama",
            {"num_key_value_heads": 4},
            {"num_key_value_heads": None, "pretraining_tp": 2, "attention_dropout": 0.5},
        ),
        ("qwen2", {}, {"sliding_window": 4, "max_window_layers": 0, "layer_types": ...}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}, {}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 0}, {}),
        ("qwen2", {"head_dim": 8}, {}),
        ("qwen3", {"attention_bias": True}, {"head_dim": ...}),
    ],
)
def test_each_option_is_honoured(tmp_path, model_type, options, changes):
    folder = saved(tmp_path, model_type, **options)
    edit_config(folder, **changes)
    assert_means_the_same(folder)
    assert "warning" not in execute(["eval", "--model", folder, *token_file(tmp_path)], None).stderr


@pytest.mark.parametrize(
    ("model_type", "changes", "named"),
    [
        ("llama", {"hidden_act": "gelu"}, '"hidden_act": "gelu"'),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, '"yarn"'),
        ("llama", {"rope_scaling": {"type": "longrope"}}, '"longrope"'),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, '"factor"'),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"model_type": "mistral"}, '"mistral"'),
        ("llama", {"num_key_value_heads": 3}, "does not divide"),
        ("llama", {"attention_bias": True}, "has no tensor model.layers.0.self_attn.q_proj.bias"),
        (
            "qwen3",
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "layer_types": ...},
            "sliding",
        ),
    ],
)
def test_what_is_not_computed_is_refused_by_name(tmp_path, model_type, changes, named):
    folder = saved(tmp_path, model_type)
    edit_config(folder, **changes)
    assert named in refusal("eval", "--model", folder, *token_file(tmp_path))


def test_a_key_that_transformers_never_reads_is_named(tmp_path):
    folder = saved(tmp_path, "qwen2")
    edit_config(folder, attention_bias=True)
    assert_means_the_same(folder)
    assert (
        '"attention_bias" is no setting'
        in execute(["eval", "--model", folder, *token_file(tmp_path)], None).stderr
    )


def test_other_heads_are_left_out_by_name(tmp_path):
    folder = tmp_path / "model"
    GPT2DoubleHeadsModel(random_model("gpt2").config).save_pretrained(folder)
    assert_means_the_same(folder)
    assert (
        "left out multiple_choice_head"
        in execute(["eval", "--model", folder, *token_file(tmp_path)], None).stderr
    )
    folder = saved(tmp_path, "llama")
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    edit_tensors(folder, lambda tensors: tensors | buffer | {"v_head.summary.weight": torch.ones(1, 48)})
    assert_means_the_same(folder)
    assert (
        "left out v_head.summary.weight,"
        in execute(["eval", "--model", folder, *token_file(tmp_path)], None).stderr
    )


def test_a_missing_part_of_a_sharded_model_is_named(tmp_path):
    random_model("llama").save_pretrained(tmp_path / "model", max_shard_size="30KB")
    part = sorted((tmp_path / "model").glob("model-*"))[1]
    part.unlink()
    assert part.name in refusal("eval", "--model", tmp_path / "model", *token_file(tmp_path))


@pytest.mark.parametrize("model_type", TYPES)
def test_an_export_has_the_sources_files_with_only_what_changed(tmp_path, model_type):
    source = saved(tmp_path, model_type, pad_token_id=3, initializer_range=1.0)
    (source / "chat_template.jinja").write_bytes(b"\xff{{ messages }}\r\n")
    files = {file.name: file.read_bytes() for file in source.iterdir() if file.suffix != ".safetensors"}
    execute(["--init", source, *token_file(tmp_path), "--steps", 2, "--out", tmp_path / "first"], None)
    source.rename(tmp_path / "gone")
    execute(["--resume", tmp_path / "first", "--steps", 3], None)
    execute(["export", "--model", tmp_path / "first", "--out", tmp_path / "same"], None)
    assert {name: (tmp_path / "same" / name).read_bytes() for name in files} == files

    changed = ["--norm-eps", 0.5] + ["--rope-scaling", "llama3", "--rope-context", 16] * (
        model_type != "gpt2"
    )
    execute(
        [
            "--init",
            tmp_path / "first",
            *token_file(tmp_path),
            *changed,
            "--steps",
            1,
            "--out",
            tmp_path / "second",
        ],
        None,
    )
    execute(["export", "--model", tmp_path / "second", "--dtype", "bf16", "--out", tmp_path / "other"], None)
    before, after = json.loads(files["config.json"]), json.loads((tmp_path / "other/config.json").read_text())
    differing = {key for key in before | after if repr(before.get(key)) != repr(after.get(key))}
    assert differing == {"dtype"} | (
        {"layer_norm_epsilon"}
        if model_type == "gpt2"
        else {"rms_norm_eps", "rope_parameters", "rope_theta", "rope_scaling"}
    )
    assert_means_the_same(tmp_path / "other")
    execute(["export", "--model", tmp_path / "second", "--out", tmp_path / "exact"], None)
    assert our_loss(tmp_path / "exact") == our_loss(tmp_path / "second")
    halves, exact = (load_file(tmp_path / name / "model.safetensors") for name in ("other", "exact"))
    assert all(torch.equal(halves[name], exact[name].bfloat16()) for name in exact)


@pytest.mark.parametrize(
    "flags",
    [
        "llama --mlp-bias --rope-scaling linear",
        "qwen2 --kv-heads 2 --head tied",
        "qwen3 --head-size 6",
        "gpt2 --head tied --mlp-width 50",
    ],
)
def test_a_model_trained_from_scratch_loads_in_transformers(tmp_path, flags):
    execute(
        [
            *token_file(tmp_path),
            "--arch",
            *flags.split(),
            "--layers",
            2,
            "--width",
            32,
            "--steps",
            20,
            "--out",
            tmp_path / "run",
        ],
        None,
    )
    execute(["export", "--model", tmp_path / "run", "--out", tmp_path / "export"], None)
    assert our_loss(tmp_path / "run") == pytest.approx(loss_of(load(tmp_path / "export")).item(), rel=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "CodeGenTokenizer"},
        {"do_lower_case": True},
        {"do_lower_case": True, "tokenizer_class": "TokenizersBackend"},
    ],
)
def test_tokenizer_settings_that_change_no_id(gpt2, tmp_path, settings):
    folder = write_folder(tmp_path / "model", gpt2.weights, gpt2.tokenizer)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert our_ids(folder, tmp_path, AWKWARD) == AutoTokenizer.from_pretrained(folder)(AWKWARD).input_ids
