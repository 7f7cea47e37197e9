"""Seeded damage to checkpoints and weights files. Under the sanitizers, any fault of the reader shows."""

import hashlib
import random
import re
import shutil
import subprocess

import pytest

from program import PROGRAM

TINY = "--layers 1 --heads 1 --width 4 --context 4 --batch 2"
TRIALS = 120


def damage(data, generator):
    """Mostly to the header, where the reader has decisions to make."""
    end = 8 + int.from_bytes(data[:8], "little")
    kind = generator.randrange(5)
    if kind == 0:
        return data[: generator.randrange(generator.choice([16, end, len(data)]))]
    if kind == 1:
        at = generator.randrange(generator.choice([8, end, len(data)]))
        return data[:at] + bytes([data[at] ^ 1 << generator.randrange(8)]) + data[at + 1 :]
    header = data[8:end]
    within = len(header) if kind == 2 else header.index(b'"wte.weight"')  # or only the metadata
    token = generator.choice(list(re.finditer(rb"[\w.+-]+", header[:within])))
    new = generator.choice(
        [b"0", b"-1", b"1e300", b"9007199254740992", b"0.5", b"null", b"[]", b"{}", b"F16", b""]
    )
    header = header[: token.start()] + new + header[token.end() :]
    return len(header).to_bytes(8, "little") + header + data[end:]


def outcome(*arguments):
    done = subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, timeout=300)
    assert done.returncode in (0, 2), done.stderr
    assert done.returncode == 0 or done.stderr.splitlines()[-1].startswith(b"train_gpt: ")
    return done.returncode


@pytest.mark.parametrize("resealed", [False, True])
def test_checkpoints(train, tmp_path, resealed):
    """With its checksum made to fit again, the damage reaches the code behind the checksum."""
    run = train("--recipe fp8 --steps 2 --eval-every 0", model=TINY)
    whole, generator, statuses = run.checkpoints[0].read_bytes(), random.Random(resealed), set()
    for trial in range(TRIALS):
        copy = shutil.copytree(run.out, tmp_path / f"copy{trial}")
        data = damage(whole, generator)
        if resealed:
            data = data[:-32] + hashlib.sha256(data[:-32]).digest()
        if data != whole:
            (copy / "checkpoints" / run.checkpoints[0].name).write_bytes(data)
            statuses.add(outcome("--resume", copy, "--steps", 3))
    assert statuses == ({0, 2} if resealed else {2})


def test_weights(train, text, tmp_path):
    whole, generator, statuses = train(model=TINY).weights, random.Random(2), set()
    for trial in range(TRIALS):
        (tmp_path / "damaged").write_bytes(damage(whole, generator))
        flags = ["--steps", 1, "--batch", 2, "--eval-every", 0, "--checkpoint-every", 0]
        statuses.add(
            outcome("--init", tmp_path / "damaged", "--data", text, "--out", tmp_path / str(trial), *flags)
        )
    assert statuses == {0, 2}
