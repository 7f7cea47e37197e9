"""Runs train_gpt as a user would, and reads what it wrote."""

import json
import os
import random
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = ROOT / os.environ.get("TRAIN_GPT", "train_gpt")
RECIPES = ["fp32", "fp16", "fp16_scaler", "bf16", "fp8"]
ODD_MODEL = "--layers 2 --width 36 --heads 3 --context 17 --batch 5"


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def sample_text(lines=400):
    words = [
        "the",
        "scale",
        "of",
        "a",
        "gradient",
        "is",
        "small",
        "naïve",
        "数",
        "when",
        "loss",
        "falls",
        "🙂",
    ]
    generator = random.Random(0)
    return "".join(" ".join(generator.choices(words, k=8)) + ".\n" for _ in range(lines))


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str
    out: Path

    def json(self, name):
        return strict_json((self.out / name).read_text())

    @property
    def log(self):
        return [strict_json(line) for line in (self.out / "log.jsonl").read_text().splitlines()]

    def column(self, key):
        return [line.get(key) for line in self.log]

    @property
    def weights(self):
        return (self.out / "model.safetensors").read_bytes()

    @property
    def outcome(self):
        """All that two equal runs have in common."""
        timings = ("step_ms", "tokens_per_s")
        return [{k: v for k, v in line.items() if k not in timings} for line in self.log], self.weights


def execute(arguments, out, status=0, **options):
    done = subprocess.run(
        [PROGRAM, *map(str, arguments)], capture_output=True, text=True, timeout=900, **options
    )
    assert done.returncode == status, done.stderr
    return Result(done.returncode, done.stdout, done.stderr, out)
