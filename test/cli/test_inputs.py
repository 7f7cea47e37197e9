"""Text files and weights files."""

import json
import random
import struct
import subprocess

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from program import PROGRAM, ROOT, execute, resume, sample_text


def test_a_text_saved_on_windows_trains_to_the_same_bits(train, tmp_path):
    (tmp_path / "windows.txt").write_bytes(sample_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert train("--data windows.txt").outcome == train().outcome


def test_a_text_from_a_pipe(train):
    assert train("--data /dev/stdin", input=sample_text(), encoding="utf-8").outcome == train().outcome


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"short", "too short"),
        (b"x" * 18, "--val-fraction 0"),
        (b"caf\xe9 au lait" * 9, "byte offset 3"),
        ("hello".encode("utf-16") * 9, "--tokenizer bytes"),
    ],
)
def test_bad_texts_are_refused(refused, tmp_path, content, cause):
    (tmp_path / "bad.txt").write_bytes(content)
    assert cause in refused("--data bad.txt")


def test_a_missing_text_a_folder_and_one_past_the_limit(refused, tmp_path):
    assert "No such file" in refused("--data missing.txt")
    assert "directory" in refused("--data .")
    assert "make data" in execute([], None, status=2, cwd=tmp_path).stderr
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(2**31 + 1)
    assert "2 GiB" in refused("--data huge.txt")


@pytest.mark.parametrize("name", ["a.jsonl", "A.PARQUET", "a.txt.gz", "a.jsonl.zst"])
def test_records_and_compressed_files_are_not_taken_for_text(train, refused, text, tmp_path, name):
    (tmp_path / name).write_bytes(text.read_bytes())
    for flag in ("--data", "--val-data"):
        assert refused(flag, name).endswith(f"data/prepare.py {name} --tokenizer bytes\n")
    first = train(f"--data {name} --data-format text --steps 3 --eval-every 0")
    assert resume(first, "--steps 6 --eval-every 100").outcome == train().outcome
    assert refused(f"--data {name} --init", first.out).endswith(f" --tokenizer {first.out}\n")


def test_any_bytes_train_with_the_byte_tokenizer(train, tmp_path):
    (tmp_path / "binary").write_bytes(random.Random(0).randbytes(999))
    assert train("--data binary --tokenizer bytes").json("run.json")["vocab_size"] == 256


def test_a_text_with_too_little_held_out_trains_and_says_so(train, tmp_path):
    (tmp_path / "small.txt").write_text("abc" * 20)
    run = train("--data small.txt")
    assert "no validation loss" in run.stderr and "val_loss" not in run.log[-1]


def test_weights_have_gpt2_names_layouts_and_pytorch_initial_values(train):
    path = train("--lr 0 --steps 1").out / "model.safetensors"
    weights, width, vocab = load_file(path), 36, len(set(sample_text()))
    shapes = {
        "wte.weight": (vocab, width),
        "wpe.weight": (17, width),
        "ln_f.weight": (width,),
        "ln_f.bias": (width,),
    }
    shapes |= {"lm_head.weight": (vocab, width), "lm_head.bias": (vocab,)}
    linears = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in range(2):
        shapes |= {f"h.{layer}.ln_{n}.{role}": (width,) for n in (1, 2) for role in ("weight", "bias")}
        for name, (inputs, outputs) in linears.items():
            prefix = f"h.{layer}.{name}"
            shapes |= {
                f"{prefix}.weight": (inputs * width, outputs * width),
                f"{prefix}.bias": (outputs * width,),
            }
            for role in ("weight", "bias"):
                assert 0.8 < np.abs(weights[f"{prefix}.{role}"]).max() * (inputs * width) ** 0.5 <= 1
    assert {name: tensor.shape for name, tensor in weights.items()} == shapes
    assert weights["wte.weight"].std() == pytest.approx(1, abs=0.1)
    assert (weights["ln_f.weight"] == 1).all() and not weights["ln_f.bias"].any()
    assert not np.array_equal(weights["h.0.mlp.c_fc.weight"], weights["h.1.mlp.c_fc.weight"])
    with safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["ampc_model"])["code_points"] == sorted(
            map(ord, set(sample_text()))
        )


def test_a_folder_brings_its_shape_and_vocabulary(train, refused, tmp_path):
    first = train("--qk-norm --steps 30")
    same = train("--lr 0 --steps 1 --batch 5 --init", first.out, model="")
    assert same.weights == first.weights
    assert same.log[0]["val_loss"] == first.log[-1]["val_loss"]

    (tmp_path / "fewer.txt").write_text("the loss falls.\n" * 50)
    assert (
        train("--data fewer.txt --lr 0 --init", first.out).weights
        == train("--lr 0 --init", first.out).weights
    )
    (tmp_path / "other.txt").write_text("the loss\n" * 50 + "Z")
    assert "line 51: character U+005A" in refused("--data other.txt --init", first.out)
    assert "--width 72 differs" in refused("--width 72 --init", first.out)
    assert "--tokenizer bytes differs" in refused("--tokenizer bytes --init", first.out)


def test_training_on_in_the_same_folder(train):
    first = train()
    elsewhere = train("--init", first.out).outcome
    assert train("--overwrite --init", first.out, out=first.out).outcome == elsewhere


def test_version_1_weights_still_open(train, tmp_path):
    (tmp_path / "abc.txt").write_text("abcé\n" * 40, encoding="utf-8")
    fixture = ROOT / "test/fixtures/weights_v1.safetensors"
    run = train("--data abc.txt --recipe fp32 --lr 0 --steps 1 --init", fixture, model="")
    assert run.log[0]["val_loss"] == pytest.approx(1.51053, abs=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_file_from_another_program_takes_the_size_flags(train, tmp_path, dtype):
    weights = {k: v.astype(dtype) for k, v in load_file(train().out / "model.safetensors").items()}
    save_file(weights, tmp_path / "plain.safetensors")
    got = load_file(train("--lr 0 --init plain.safetensors").out / "model.safetensors")
    assert all(np.array_equal(got[name], weights[name]) for name in weights)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: w.pop("ln_f.bias"), "no tensor ln_f.bias"),
        (lambda w: w.update({"h.2.ln_1.bias": w["ln_f.bias"].copy()}), "h.2.ln_1.bias is not part"),
        (lambda w: w.update({"h.0.mlp.c_fc.weight": w["h.0.mlp.c_fc.weight"].T.copy()}), "is [144, 36]"),
        (lambda w: w.update({"ln_f.bias": w["ln_f.bias"].astype(np.int32)}), "not F32"),
        (lambda w: w["ln_f.bias"].put(3, np.nan), "element 3 of tensor ln_f.bias is not finite"),
    ],
)
def test_weights_of_another_model_are_refused(train, refused, tmp_path, change, cause):
    weights = load_file(train().out / "model.safetensors")
    change(weights)
    save_file(weights, tmp_path / "w.safetensors")
    assert cause in refused("--init w.safetensors")


def test_damaged_weights_are_refused(train, refused, tmp_path):
    whole = train().weights
    damaged = [
        (b"", "only 0 bytes"),
        (whole[:100], "header does not fit"),
        (whole[:-1], "truncated"),
        (whole + b"\0", "do not add up"),
        (struct.pack("<Q", 2**64 - 1) + whole[8:], "header does not fit"),
        (whole.replace(b'{"__meta', b'["__meta'), "not a JSON object"),
        (whole.replace(b'"ampc_version":"1"', b'"ampc_version":"9"'), "format version 9"),
        (whole.replace(b"code_points", b"code_p0ints"), "description"),
    ]
    for content, cause in damaged:
        (tmp_path / "w.safetensors").write_bytes(content)
        assert cause in refused("--init w.safetensors")


def test_random_damage_to_a_header_never_crashes(train, tmp_path, text):
    whole, generator = train().weights, random.Random(1)
    header_end = 8 + struct.unpack("<Q", whole[:8])[0]
    statuses = set()
    for _ in range(60):
        content = bytearray(whole)
        content[generator.randrange(header_end)] = generator.choice(b'0189-e"[]{},:\0')
        (tmp_path / "w.safetensors").write_bytes(content)
        flags = [
            "--data",
            text,
            "--init",
            "w.safetensors",
            "--steps",
            "1",
            "--batch",
            "1",
            "--eval-every",
            "0",
        ]
        statuses.add(subprocess.run([PROGRAM, *flags], cwd=tmp_path, capture_output=True).returncode)
    assert statuses - {0} == {2}
