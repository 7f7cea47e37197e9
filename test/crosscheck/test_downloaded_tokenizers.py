"""SmolLM2's tokenizer against transformers and tokenizers."""

import os
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from program import ROOT
from tokenizer_styles import TEXT, change_json, our_ids

MODEL = ROOT / "data/SmolLM2-135M"
WHOLE = TEXT + "<|im_start|>user" + Path(os.environ["DATA"]).read_text(encoding="utf-8-sig")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(MODEL, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))


def test_smollm2_has_transformers_ids(folder, tmp_path):
    assert our_ids(folder, tmp_path, WHOLE) == AutoTokenizer.from_pretrained(MODEL)(WHOLE).input_ids


def test_under_the_plain_class_it_splits_digits_as_its_file_says(folder, tmp_path):
    change_json(folder / "tokenizer_config.json", lambda c: c.update(tokenizer_class="TokenizersBackend"))
    want = Tokenizer.from_file(str(MODEL / "tokenizer.json")).encode(WHOLE).ids
    assert our_ids(folder, tmp_path, WHOLE) == want
