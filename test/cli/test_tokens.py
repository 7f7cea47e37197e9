"""The BPE beside the tokenizers library's, and token shards."""

import json
import random
import shutil

import numpy as np
import pytest

from gpt2_folder import AWKWARD
from program import answer, refusal, resume, sample_text

MAGIC = 20240520


def tokenize(model, tmp_path, content):
    (tmp_path / "in.txt").write_bytes(content.encode())
    return answer("tokenize", "--model", model, "--data", tmp_path / "in.txt")


def test_ids_equal_the_library_s(gpt2, tmp_path):
    pieces = [*set(AWKWARD), "'s", "'ll", "  ", "the", "<|endoftext|>"]
    shuffled = "".join(random.Random(0).choices(sorted(pieces), k=20000))
    for content in (AWKWARD, sample_text(), shuffled, "", "gradient" * 20000, " " * 100000 + "x"):
        assert tokenize(gpt2.folder, tmp_path, content) == gpt2.tokenizer.encode(content).ids


def test_files_as_people_save_them(gpt2, tmp_path):
    want = gpt2.tokenizer.encode(AWKWARD).ids
    assert tokenize(gpt2.folder, tmp_path, "\ufeff" + AWKWARD.replace("\n", "\r\n")) == want
    folder = tmp_path / "old"
    folder.mkdir()
    gpt2.tokenizer.model.save(str(folder))
    assert tokenize(folder, tmp_path, AWKWARD) == want
    for file in folder.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert tokenize(folder, tmp_path, AWKWARD) == want


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.update(normalizer={"type": "NFC"}), "normalizer"),
        (lambda t: t["pre_tokenizer"].update(add_prefix_space=True), "add_prefix_space"),
        (lambda t: t["model"]["merges"].append(["th", "nothing"]), "is not of two tokens"),
        (lambda t: t["model"]["vocab"].update(a=0), "no id of its own"),
        (lambda t: t.update(model={"type": "WordPiece"}), "not BPE"),
    ],
)
def test_another_or_a_damaged_tokenizer_is_refused(gpt2, text, tmp_path, change, cause):
    file = shutil.copytree(gpt2.folder, tmp_path / "copy") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    change(tokenizer)
    file.write_text(json.dumps(tokenizer))
    assert cause in refusal("tokenize", "--model", file.parent, "--data", text)


def write_shard(path, ids, header=True, **fields):
    words = np.zeros(256 if header else 0, np.uint32)
    if header:
        words[:3] = fields.get("magic", MAGIC), fields.get("version", 1), fields.get("count", len(ids))
    path.write_bytes(words.tobytes() + np.array(ids, np.uint16).tobytes())
    return path


def test_tokenize_writes_llm_c_s_shard_or_bare_ids(gpt2, text, tmp_path):
    ids, out = gpt2.tokenizer.encode(text.read_text()).ids, tmp_path / "new/out.bin"
    flags = ["tokenize", "--model", gpt2.folder, "--data", text, "--out", out]
    assert (
        answer(*flags, raw=True) == b""
        and out.read_bytes() == write_shard(tmp_path / "want", ids).read_bytes()
    )
    assert "--overwrite" in refusal(*flags) and "the text itself" in refusal(
        *flags, "--out", text, "--overwrite"
    )
    assert (
        answer(*flags, "--overwrite", "--shard-format", "uint16")
        == ids
        == np.fromfile(out, np.uint16).tolist()
    )


@pytest.mark.parametrize("order", ["random", "sequential"])
def test_shards_train_as_their_text_does(train, gpt2, text, tmp_path, order):
    ids = gpt2.tokenizer.encode(text.read_text()).ids
    for number, part in enumerate([ids[:5], [], ids[5:300], ids[300:]]):
        write_shard(tmp_path / f"part_{number}.bin", part)
    write_shard(tmp_path / "bare[1],.bin", ids, header=False)
    flags = f"--tokenizer-from {gpt2.folder} --data-order {order}"
    want = train(flags).outcome
    for data in (
        "llmc --data part_*.bin",
        "llmc --data part_0.bin,part_[23].bin",
        "uint16 --data bare[1],.bin",
    ):
        assert train(f"{flags} --data-format {data}").outcome == want


def test_shards_need_no_tokenizer_and_validate_on_their_own_file(train, tmp_path):
    write_shard(tmp_path / "train_a.bin", [1, 2, 3] * 99)
    write_shard(tmp_path / "val.bin", [3, 2, 1, 40] * 30)
    flags = "--data train_*.bin --val-data val.bin --data-format llmc --lr 0.02"
    run = train(flags)
    assert "297 tokens to train on, 120 held out" in run.stderr and run.json("run.json")["vocab_size"] == 41
    assert run.log[-1]["val_loss"] > run.log[-1]["loss"] + 1
    assert (
        resume(train(f"{flags} --steps 3 --eval-every 0"), "--steps 6 --eval-every 100").outcome
        == run.outcome
    )
    assert (
        answer("eval", "--model", run.out, "--data", tmp_path / "val.bin", "--data-format", "llmc")["tokens"]
        == 119
    )
    write_shard(tmp_path / "train_b.bin", [1])
    assert "not the data" in resume(run, "--steps 9", status=2).stderr


@pytest.mark.parametrize(
    ("shard", "flags", "cause"),
    [
        ({}, "", "give --data-format llmc"),
        ({}, "--tokenizer bytes", "give --data-format llmc"),
        ({}, "--data-format uint16", "give --data-format llmc"),
        ({"header": False}, "", "--data-format uint16"),
        ({"header": False}, "--data-format llmc", "give --data-format uint16"),
        ({"count": 101}, "--data-format llmc", "counts 101 tokens, and it holds 100"),
        ({"magic": 20240801, "version": 7}, "--data-format llmc", "Llama 3"),
        ({}, "--data-format llmc --vocab-size 77", "token 77 at position 77 (byte offset 1178)"),
        ({}, "--data-format llmc --data none_*.bin", "none_*.bin"),
        ({}, "--data-format llmc --tokenizer char", "--tokenizer-from"),
        ({}, "--data-format llmc --val-data s.bin --val-fraction 0.5", "without --val-data"),
    ],
)
def test_a_bad_shard_names_its_cause(refused, tmp_path, shard, flags, cause):
    write_shard(tmp_path / "s.bin", range(100), **shard)
    assert cause in refused(f"--data s.bin {flags}")


@pytest.mark.release_only
def test_a_shard_past_4_gib(refused, tmp_path):
    count = 2**31 + 1000
    with write_shard(tmp_path / "huge.bin", [], count=count).open("r+b") as file:
        file.seek(1024 + 2 * (count - 1))
        file.write((9).to_bytes(2, "little"))
    assert f"token 9 at position {count - 1} " in refused("--data huge.bin --data-format llmc --vocab-size 9")


def test_the_files_beside_a_vocab_json(gpt2, text, tmp_path):
    gpt2.tokenizer.model.save(str(tmp_path))
    pad = gpt2.tokenizer.get_vocab_size()
    (tmp_path / "added_tokens.json").write_text(json.dumps({"[PAD]": pad}))
    assert tokenize(tmp_path, tmp_path, "the[PAD]") == [*gpt2.tokenizer.encode("the").ids, pad]
    merges = tmp_path / "merges.txt"
    merges.write_bytes(b"\n".join(merges.read_bytes().split(b"\n")[:-2]))
    assert "cut short" in refusal("tokenize", "--model", tmp_path, "--data", text)
    (tmp_path / "tokenizer_config.json").write_text('{"add_prefix_space": true}')
    assert "add_prefix_space" in refusal("tokenize", "--model", tmp_path, "--data", text)
