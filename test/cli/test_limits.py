"""The memory check counts all that a command holds, cost grows with the work, and idle settings are named."""

import random
import re
import resource
import subprocess

import pytest

from every_command import STEPS
from faults import TINY
from program import PROGRAM, answer, execute, resume, sample_text

WIDE = "--layers 1 --width 512 --heads 2 --context 128"
MEGABYTE = 1 << 20


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    (folder / "text.txt").write_text(sample_text(4000), encoding="utf-8")
    (folder / "long.txt").write_text("the quick brown fox\n" * 2_000_000)
    (folder / "short.txt").write_text(sample_text(40), encoding="utf-8")
    flags = f"{WIDE} --data text.txt --tokenizer bytes --batch 1 --steps 1 --eval-every 0"
    execute([*flags.split(), "--checkpoint-every", 0, "--out", "model"], None, cwd=folder)
    return folder


def under_limit(flags, megabytes, folder):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (megabytes * MEGABYTE,) * 2)

    threads = [] if flags.startswith("tokenize") else ["--threads", "1", "--device", "cpu"]
    return subprocess.run(
        [PROGRAM, *flags.split(), *threads], capture_output=True, text=True, cwd=folder, preexec_fn=limit
    )


@pytest.mark.release_only
@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (
            f"train {WIDE} --data text.txt --batch 16 --steps 1 --eval-every 0 --out t --overwrite",
            "--grad-accum",
        ),
        (
            f"compare {WIDE} --data text.txt --batch 16 --steps 1 --eval-every 0 --recipe bf16 --shrinks 1 --out c --overwrite",
            "--grad-accum",
        ),
        ("audit --model model --batches 6 --context 8 --no-rank-sites --recipe bf16", "--batches"),
        ("eval --model model --data short.txt", "--logit-rows"),
        ("sample --model model --tokens 2", "quantize"),
        ("tokenize --model model --data long.txt --out long.bin --overwrite", "split the text"),
        (
            "quantize --model model --data text.txt --method gptq --calibration-tokens 512 --out q --overwrite",
            "--method rtn",
        ),
        (
            "quantize --model model --data text.txt --calibration-tokens 20000 --out q --overwrite",
            "--calibration-tokens",
        ),
        (
            "quantize --model model --data text.txt --compare --weights int8 --method rtn --calibration-tokens 1 --eval-windows 2",
            "--compare",
        ),
        ("bench --matmul-size 2048 --seconds 0 --recipes fp32 --layers 1 --batch 1", "--matmul-size"),
    ],
    ids=lambda value: value.split()[0],
)
def test_what_passes_the_memory_check_fits(wide, flags, advice):
    """The limit rises to just above what each refusal asks for. The first that passes has to be enough."""
    megabytes, refusals = 1, []
    while under_limit("tokenize --model model --data text.txt", megabytes, wide).returncode != 0:
        megabytes += 8  # The libraries and the mapped model take so much.
    while (done := under_limit(flags, megabytes, wide)).returncode == 2:
        refusals.append(done.stderr.splitlines()[-1])
        needed = int(re.search(r"needs (\d+) bytes", refusals[-1])[1])
        megabytes = max(megabytes, needed // MEGABYTE) + 2
    assert done.returncode == 0, (done.stderr, refusals)
    assert advice in refusals[-1]


def test_a_save_does_not_look_at_the_other_checkpoints(faults, text, tmp_path):
    def calls(steps):
        flags = ["--data", text, *TINY, "--steps", steps, "--checkpoint-every", 1, "--checkpoint-keep", 999]
        return len(faults.calls([*flags, "--out", tmp_path / str(steps)]))

    assert calls(100) < 11 * calls(10)


def test_a_comparison_rewrites_no_more_rows_than_it_takes_steps(faults, text, tmp_path):
    flags = ["--data", text, *STEPS, "--steps", 1, "--recipe", "fp32", "--shrinks", 1, "--seeds", 100]
    rows = runs = 0
    for function, path in faults.calls(["compare", *flags, "--out", tmp_path / "c"]):
        runs += function == "rename" and path.endswith("model.safetensors")
        rows += runs * (function == "rename" and path.endswith("summary.json"))
    assert runs <= rows <= 2 * runs == 200


@pytest.mark.parametrize("letters", ["a", "=", "the", "scalegradintmw", "数ï"])
def test_a_word_longer_than_a_window_has_the_tokens_of_the_whole(gpt2, tmp_path, letters):
    word = "".join(random.Random(0).choices(letters, k=50_001))
    (tmp_path / "word.txt").write_text(word, encoding="utf-8")
    assert (
        answer("tokenize", "--model", gpt2.folder, "--data", tmp_path / "word.txt")
        == gpt2.tokenizer.encode(word).ids
    )


@pytest.mark.parametrize(
    ("first", "then", "idle"),
    [
        ("--schedule cosine", "--lr 1e-2", "--lr"),
        ("--schedule cosine", "--lr 1e-2 --decay-steps 12", None),
        ("", "--lr 1e-2", None),
        ("", "--warmup 4", "--warmup"),
        ("", "--warmup 9", None),
        ("", "--inject overflow@2", "--inject"),
        ("--inject overflow@2", "", None),
        ("--eval-every 0", "--eval-windows 3", "--eval-windows"),
        ("--val-fraction 0", "--eval-every 3", "--eval-every"),
        ("--weight-decay 0", "--decay matrices", "--decay"),
    ],
)
def test_a_setting_that_can_have_no_effect_on_a_resume_says_so(train, first, then, idle):
    said = resume(train(first), f"--steps 12 {then}").stderr
    assert re.findall(r"warning (\S+) has no effect", said) == [idle] * bool(idle)


def test_a_setting_that_can_have_no_effect_on_a_new_command_says_so(train):
    run = train()
    assert "has no effect" not in train("--config", run.out / "run.json").stderr
    assert "--weight-init has no effect" in train("--weight-init gpt2 --init", run.out).stderr
    assert (
        "--min-lr has no effect" in train("--schedule cosine --warmup 6 --min-lr 0", command="compare").stderr
    )
    assert (
        "--top-k has no effect"
        in execute(["sample", "--model", run.out, "--temperature", 0, "--top-k", 2], None).stderr
    )
