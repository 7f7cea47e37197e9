"""distilgpt2, gpt2 and SmolLM2-135M against transformers, tokenizers and llama.cpp's converter."""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from gpt2_folder import AWKWARD
from program import ROOT, answer, execute

DATA = Path(os.environ["DATA"]).resolve()
TEXT = DATA.read_text(encoding="utf-8-sig")
MODELS = pytest.mark.parametrize(
    "model",
    [ROOT / "data/distilgpt2", ROOT / "data/gpt2", ROOT / "data/SmolLM2-135M"],
    ids=lambda path: path.name,
)


@pytest.fixture
def excerpt(tmp_path):
    (tmp_path / "excerpt.txt").write_text(TEXT[-7000:])
    return tmp_path / "excerpt.txt"


@torch.no_grad()
def their_loss(folder, text, context):
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder)(text).input_ids)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    windows = ids.unfold(0, context + 1, context)
    logits = model(windows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()).item()


def assert_same_loss(folder, excerpt, context):
    ours = answer("eval", "--model", folder, "--data", excerpt, "--context", context)["loss"]
    theirs = their_loss(folder, excerpt.read_text(), context)
    print(f"\n{folder.name}, context {context}: our loss is {ours:.6f}, and transformers' {theirs:.6f}")
    assert ours == pytest.approx(theirs, abs=1e-4)
    return ours


@MODELS
@pytest.mark.parametrize("context", [1024, 100])
def test_eval(model, excerpt, context):
    assert_same_loss(model, excerpt, context)


def assert_same_greedy_tokens(model, prompt):
    inputs = AutoTokenizer.from_pretrained(model)(prompt, return_tensors="pt")
    theirs = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).generate(
        **inputs, max_new_tokens=50, do_sample=False
    )
    ours = answer("sample", "--model", model, "--prompt", prompt, "--tokens", 50, "--temperature", 0)
    assert ours["ids"] == theirs[0, -50:].tolist()


@MODELS
@pytest.mark.parametrize("prompt", ["The meaning of life is", TEXT[:700]], ids=["short", "long"])
def test_greedy_sampling(model, prompt):
    assert_same_greedy_tokens(model, prompt)


@MODELS
def test_an_exported_fine_tune(model, excerpt, tmp_path):
    flags = ["--context=64", "--steps=4", "--eval-every=0", "--checkpoint-every=0"]
    execute(["--init", model, "--data", DATA, *flags, "--out", tmp_path / "run"], None)
    answer("export", "--model", tmp_path / "run", "--out", tmp_path / "export", raw=True)
    tuned = assert_same_loss(tmp_path / "export", excerpt, 64)
    assert tuned == answer("eval", "--model", tmp_path / "run", "--data", excerpt, "--context", 64)["loss"]
    assert tuned < their_loss(model, excerpt.read_text(), 64) - 0.05
    assert_same_greedy_tokens(tmp_path / "export", "ROMEO:\nBut soft")
    converter = [sys.executable, ROOT / "build/llama.cpp/convert_hf_to_gguf.py", tmp_path / "export"]
    converted = subprocess.run(
        [*converter, "--outfile", tmp_path / "tuned.gguf"], capture_output=True, text=True
    )
    assert converted.returncode == 0, converted.stderr[-2000:]


@pytest.mark.parametrize(
    "flags", ["--head tied --weight-init gpt2", "--head no_bias --no-attn-scale --tokenizer bytes"]
)
def test_an_exported_model_of_our_own(excerpt, tmp_path, flags):
    execute(["--data", DATA, "--steps", 10, "--out", tmp_path / "run", *flags.split()], None)
    answer("export", "--model", tmp_path / "run", "--out", tmp_path / "export", raw=True)
    ours = answer("eval", "--model", tmp_path / "run", "--data", excerpt)["loss"]
    assert ours == pytest.approx(their_loss(tmp_path / "export", excerpt.read_text(), 64), abs=1e-4)


def test_a_model_that_transformers_saves_in_bf16(excerpt, tmp_path):
    AutoModelForCausalLM.from_pretrained(ROOT / "data/distilgpt2").bfloat16().save_pretrained(
        tmp_path / "saved"
    )
    AutoTokenizer.from_pretrained(ROOT / "data/distilgpt2").save_pretrained(tmp_path / "saved")
    assert_same_loss(tmp_path / "saved", excerpt, 256)


def test_token_ids(tmp_path):
    theirs, generator = Tokenizer.from_file(str(ROOT / "data/gpt2/tokenizer.json")), random.Random(0)
    mixed = "".join(generator.choices([*sorted(set(AWKWARD)), "'s", "'ve", "   ", " the"], k=100000))
    word = "".join(generator.choices("etaoinshr", k=1000000))
    for name, text in {
        "the text": TEXT,
        "awkward": AWKWARD,
        "mixed": mixed,
        "a quarter": word[:250000],
        "a 1 MB word": word,
        "1 MB of a": "a" * 1000000,
        "1 MB of spaces": " " * 1000000,
    }.items():
        (tmp_path / "in.txt").write_bytes(text.encode())
        started = time.perf_counter()
        ours = answer("tokenize", "--model", ROOT / "data/gpt2", "--data", tmp_path / "in.txt")
        print(f"\n{name}: {len(ours)} tokens in {time.perf_counter() - started:.2f} s", end="")
        assert ours == theirs.encode(text).ids
