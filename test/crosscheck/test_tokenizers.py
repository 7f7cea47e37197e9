"""Our ids against AutoTokenizer's, on folders that transformers saved and on its older layouts."""

import json
import random

import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer, GPT2Tokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer

from gpt2_folder import END
from program import ODD_MODEL, execute, refusal
from tokenizer_styles import MARKS, STYLES, TEXT, change_json, make_style, our_ids


def assert_same_ids(folder, scratch):
    theirs = AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    assert our_ids(folder, scratch) == theirs
    return theirs


def save(folder, tokenizer, model_type="llama"):
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def from_tables(kind, **options):
    model = json.loads(make_style("gpt2").to_str())["model"]
    return kind(vocab=model["vocab"], merges=[tuple(pair) for pair in model["merges"]], **options)


def to_vocab_and_merges(folder):
    def drop_unmerged(vocab):  # Beside a merges.txt, such a token means that the file was cut short.
        vocab["\u0100zebra"] = vocab.pop("Ġzebra")

    AutoTokenizer.from_pretrained(folder).backend_tokenizer.model.save(str(folder))
    change_json(folder / "vocab.json", drop_unmerged)
    (folder / "tokenizer.json").unlink()


@pytest.mark.parametrize("style", STYLES)
def test_a_file_s_own_rules_also_after_a_run_and_its_export(style, tmp_path):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=make_style(style), eos_token="</s>")
    tokenizer.add_tokens(["a<", "e\u0301", "\ufb01n", AddedToken("<s>", normalized=False)])
    folder = save(tmp_path / "saved", tokenizer)
    want = assert_same_ids(folder, tmp_path)
    flags = ["--data", "in.txt", "--tokenizer-from", folder, "--head", "tied", "--steps", 1, "--out", "run"]
    execute([*flags, *ODD_MODEL.split()], None, cwd=tmp_path)
    assert our_ids(tmp_path / "run", tmp_path) == want
    execute(["export", "--model", "run", "--out", "export"], None, cwd=tmp_path)
    assert assert_same_ids(tmp_path / "export", tmp_path) == want
    assert AutoTokenizer.from_pretrained(tmp_path / "export").eos_token == "</s>"


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    "name",
    [None, "GPT2Tokenizer", "Qwen2TokenizerFast", "LlamaTokenizerFast", "PreTrainedTokenizerFast"],
)
def test_the_class_and_the_model_type_choose_the_rules(model_type, name, tmp_path):
    folder = save(
        tmp_path / "saved", PreTrainedTokenizerFast(tokenizer_object=make_style("llama3")), model_type
    )
    change_json(folder / "tokenizer_config.json", lambda config: config.update(tokenizer_class=name))
    assert_same_ids(folder, tmp_path)


@pytest.mark.parametrize("whole", [True, False], ids=["tokenizer.json", "vocab.json"])
@pytest.mark.parametrize("kind", [GPT2Tokenizer, Qwen2Tokenizer])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bos_token": "<s>", "add_bos_token": True},
        {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "padding_side": "left"},
        {"extra_special_tokens": ["<extra>", "<s"], "model_max_length": 9, "chat_template": "{{ messages }}"},
        {"extra_special_tokens": {"image_token": "<extra>"}, "clean_up_tokenization_spaces": True},
    ],
    ids=lambda options: "+".join(options),
)
def test_saved_options(kind, options, whole, tmp_path):
    folder = save(tmp_path / "saved", from_tables(kind, **options), "gpt2")
    if not whole:
        to_vocab_and_merges(folder)
        change_json(folder / "tokenizer_config.json", lambda config: config.update(options))
    first = assert_same_ids(folder, tmp_path)[0]
    assert (first == AutoTokenizer.from_pretrained(folder).bos_token_id) == ("add_bos_token" in options)


def test_padding_and_truncation_in_the_file_only_add_their_token(tmp_path):
    inner = make_style("llama3")
    inner.enable_truncation(5)
    inner.enable_padding(pad_token="zebras", length=10**5)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    inner.save(str(tmp_path / "tokenizer.json"))
    assert inner.get_vocab_size() in assert_same_ids(tmp_path, tmp_path)


def write_random_configs(folder, generator, size):
    """The four files name some of the same tokens, and need not agree."""
    words = [*MARKS, "ï", "e\u0301", "the", "\ufb01n"]

    def some(items):
        return generator.sample(items, generator.randrange(4))

    def entry(text, **more):
        return {"content": text, "lstrip": False, "normalized": generator.random() < 0.5, **more}

    def roles(**more):
        names = some(["bos_token", "eos_token", "unk_token", "pad_token", "mask_token"])
        texts = generator.sample(words, len(names))
        chosen = {name: generator.choice([text, entry(text, **more)]) for name, text in zip(names, texts)}
        return chosen | {key: some(words) for key in some(["additional_special_tokens", None, None]) if key}

    config = roles(__type="AddedToken") | {"add_bos_token": generator.random() < 0.5}
    config["tokenizer_class"] = json.loads((folder / "tokenizer_config.json").read_text())["tokenizer_class"]
    if generator.random() < 0.4:
        listed = enumerate(some(words), size)
        config["added_tokens_decoder"] = {n: entry(t, special=generator.random() < 0.5) for n, t in listed}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "special_tokens_map.json").write_text(json.dumps(roles()))
    (folder / "added_tokens.json").write_text(json.dumps({t: n for n, t in enumerate(some(words), size)}))


@pytest.mark.parametrize("seed", range(60))
def test_the_layouts_of_older_releases(seed, tmp_path):
    generator = random.Random(seed)
    kind = generator.choice([GPT2Tokenizer, Qwen2Tokenizer, None])
    tokenizer = from_tables(kind) if kind else PreTrainedTokenizerFast(tokenizer_object=make_style("qwen2"))
    tokenizer.add_tokens(generator.sample(["a<", "<s", "<s>"], generator.randrange(3)))
    folder = save(tmp_path / "saved", tokenizer)
    if kind and generator.random() < 0.5:
        to_vocab_and_merges(folder)
    write_random_configs(folder, generator, len(tokenizer))
    assert_same_ids(folder, tmp_path)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"add_prefix_space": True}, "add_prefix_space"),
        ({"add_eos_token": True}, "add_eos_token"),
        ({"split_special_tokens": True}, "split_special_tokens"),
        ({"mask_token": AddedToken("<mask>", lstrip=True)}, "lstrip"),
        ({"pad_token": AddedToken("<pad>", single_word=True), "unk_token": END}, "single_word"),
    ],
)
def test_a_saved_option_that_we_lack_is_refused_by_name(options, name, text, tmp_path):
    folder = save(tmp_path / "saved", from_tables(GPT2Tokenizer, **options), "gpt2")
    assert name in refusal("tokenize", "--model", folder, "--data", text)
