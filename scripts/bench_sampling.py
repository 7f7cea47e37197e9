"""Times greedy sampling from GPT-2 in our formats, in transformers and in llama.cpp, on the same cores.

The contenders take turns, a fresh process each time, and each ratio is the median of the rounds' own ratios.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from bench import PYTORCH_ENVIRONMENT, core_count, peak_mb, spread_of

HERE = Path(__file__).resolve().parent
RATIOS = (
    ("fp32", "transformers fp32"),
    ("int4", "fp16"),
    ("fp16", "llama.cpp F16"),
    ("int8", "llama.cpp Q8_0"),
    ("int4", "llama.cpp Q4_0"),
)


@dataclass
class Contender:
    command: list[object]
    speeds: list[float] = field(default_factory=list)
    peak_mb: float = 0

    def take_turn(self) -> None:
        output, peak = run(*self.command)
        report = json.loads(output)
        self.speeds.append(report[0]["avg_ts"] if isinstance(report, list) else report["tokens_per_s"])
        self.peak_mb = max(self.peak_mb, peak)


def run(*command: object) -> tuple[bytes, float]:
    """Runs a command, and returns its output and its peak memory in MB."""
    words = [str(word) for word in command]
    environment = os.environ | (PYTORCH_ENVIRONMENT if words[0] == sys.executable else {})
    with tempfile.TemporaryFile("w+", errors="replace") as messages:
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=messages, env=environment) as process:
            assert process.stdout
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            messages.seek(0)
            sys.exit(f"bench: {' '.join(words)} failed:\n{messages.read()}")
    return output, peak_mb(usage.ru_maxrss)


def ours(args: argparse.Namespace, scratch: Path) -> dict[str, Contender]:
    machine = ["--device=cpu", f"--threads={args.threads}", f"--isa={args.isa}"]
    sample = [args.program, "sample", *machine, f"--tokens={args.tokens}", "--temperature=0", "--json"]
    contenders = {
        name: Contender([*sample, "--model", args.model, "--recipe", name]) for name in ("fp32", "fp16")
    }
    for name in ("int8", "int4", "e2m1"):
        run(
            args.program,
            "quantize",
            *machine,
            "--model",
            args.model,
            "--weights",
            name,
            "--out",
            scratch / name,
        )
        contenders[name] = Contender([*sample, "--model", scratch / name])
    return contenders


def llama_cpp(args: argparse.Namespace, scratch: Path) -> dict[str, Contender]:
    """Prepares llama.cpp's models. Their embeddings and head get 8 bits, as train_gpt's do."""
    path = os.pathsep.join([str(HERE.parent / ".venv-llama/bin"), os.environ["PATH"]])
    bench, quantize = (shutil.which(name, path=path) for name in ("llama-bench", "llama-quantize"))
    if not bench or not quantize:
        print("llama.cpp is not installed, and is left out", file=sys.stderr)
        return {}
    run(sys.executable, HERE / "gpt2_gguf.py", args.model, scratch / "F16")
    for name in ("Q8_0", "Q4_0"):
        run(quantize, "--pure", "--token-embedding-type", "q8_0", scratch / "F16", scratch / name, name)
    command = [bench, "-p", 0, "-n", args.tokens, "-t", args.threads, "-ngl", 0, "-r", 1, "-o", "json"]
    return {
        f"llama.cpp {name}": Contender([*command, "-m", scratch / name]) for name in ("F16", "Q8_0", "Q4_0")
    }


def print_table(contenders: dict[str, Contender]) -> None:
    print(f"{'sampling':20} {'tokens/s':>9} {'peak MB':>8}")
    for name, c in contenders.items():
        print(f"{name:20} {statistics.median(c.speeds):9.1f} {c.peak_mb:8.0f}")
    for top, bottom in RATIOS:
        if bottom in contenders:
            print(
                f"speed of {top} / {bottom}: {spread_of(contenders[top].speeds, contenders[bottom].speeds)}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("train_gpt").absolute())
    parser.add_argument("--model", type=Path, required=True, help="a Hugging Face GPT-2 folder")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=core_count())
    parser.add_argument("--isa", default="auto", help="the instruction set that train_gpt uses")
    args = parser.parse_args()
    if min(args.rounds, args.tokens) < 2:
        parser.error("--rounds and --tokens must be at least 2")
    peer = [sys.executable, HERE / "torch_sample.py", "--model", args.model, "--tokens", args.tokens]
    with tempfile.TemporaryDirectory() as scratch:
        contenders = {"transformers fp32": Contender([*peer, "--threads", args.threads])}
        contenders |= ours(args, Path(scratch)) | llama_cpp(args, Path(scratch))
        for number in range(args.rounds):
            print(f"sampling: round {number + 1} of {args.rounds}", end="\r", file=sys.stderr)
            for contender in list(contenders.values())[:: 1 if number % 2 else -1]:
                contender.take_turn()
        print(file=sys.stderr)
    print_table(contenders)


if __name__ == "__main__":
    main()
