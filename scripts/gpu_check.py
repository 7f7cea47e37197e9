"""Runs everything that needs a real GPU, and writes one report. It needs no network.

Each stage has a time limit, and a failure never stops the later ones: one short visit shows every fault.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

BUILD = "build/gpu-check"
PROGRAM = f"{BUILD}/train_gpt"
OPERATIONS = (
    "transfers",
    "quantize",
    "matmul",
    "attention",
    "layers",
    "optimizer",
    "wire",
    "operands",
    "narrow_adamw",
    "cached_attention",
    "packed",
)
TAIL_LINES = 60


@dataclass(frozen=True)
class Stage:
    name: str
    command: list[str]
    seconds: float
    lacks: str = ""  # what this machine lacks for it; the stage is then skipped


@dataclass(frozen=True)
class Outcome:
    stage: Stage
    result: str
    seconds: float = 0
    output: str = ""


def python_with(package: str) -> tuple[str, str]:
    """An interpreter that has the package, and what is lacking if none has."""
    for python in filter(shutil.which, (sys.executable, ".venv/bin/python")):
        probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec('{package}'))"
        if subprocess.run([python, "-c", probe]).returncode == 0:
            return python, ""
    return sys.executable, package


def lacking(program: str) -> str:
    return "" if shutil.which(program) else program


def stages(data: str, scratch: Path) -> list[Stage]:
    """The most telling first, since the deadline takes from the end."""
    (tester, no_pytest), (torch, no_torch) = python_with("pytest"), python_with("torch")
    pytest, comparison = [tester, "-m", "pytest", "-q"], str(scratch / "comparison")
    compare = [PROGRAM, "compare", "--device=cuda", f"--data={data}", f"--out={comparison}"]
    bench = [PROGRAM, "bench", "--device=cuda", "--seconds=0.5"]
    peer = [torch, "scripts/bench.py", f"--program={PROGRAM}", f"--data={data}", "--device=cuda"]
    peer += ["--rounds=3", "--recipes=bf16"]
    sanitized = [*(("memcheck", name) for name in OPERATIONS), ("racecheck", "attention")]
    return [
        Stage("the GPU", ["nvidia-smi"], 15),
        Stage("build", ["make", "-k", "CUDA=1", f"BUILD={BUILD}", "gpu-test-programs"], 150),
        *(Stage(f"operations: {name}", [f"{BUILD}/gpu/test_{name}"], 40) for name in OPERATIONS),
        Stage(
            "runs beside the CPU's",
            [
                *pytest,
                "test/cuda/test_device.py",
                "test/cuda/test_diagnosis.py",
                "test/cuda/test_inference.py",
            ],
            90,
            no_pytest,
        ),
        Stage("NCCL on every GPU", [*pytest, "test/cuda/test_nccl.py"], 60, no_pytest or lacking("mpirun")),
        Stage("the comparison", compare, 60),
        Stage("its conclusions", [sys.executable, "test/check_comparison.py", comparison], 10),
        *(
            Stage(
                f"{tool}: {name}",
                ["compute-sanitizer", "--error-exitcode=1", f"--tool={tool}", f"{BUILD}/gpu/test_{name}"],
                20,
                lacking("compute-sanitizer"),
            )
            for tool, name in sanitized
        ),
        Stage("speed: default model", bench, 30),
        Stage("speed: default model beside PyTorch", [*peer, "--models=default"], 40, no_torch),
        Stage("speed: 1.5B", [*bench, "--config=configs/gpt2_1558m.json", "--recipes=bf16,fp8"], 100),
        Stage("speed: 124M beside PyTorch", [*peer, "--models=gpt2-gpu", "--all-pytorch"], 150, no_torch),
    ]


@functools.cache
def gpu_count() -> int:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len(visible.split(","))
    return max(1, subprocess.getoutput("nvidia-smi --list-gpus").count("GPU "))


def run(stage: Stage, seconds_left: float) -> Outcome:
    if stage.lacks:
        return Outcome(stage, f"skipped: no {stage.lacks}")
    if seconds_left <= 0:
        return Outcome(stage, "FAILED: no time was left")
    started = time.monotonic()
    environment = os.environ | {
        "TRAIN_GPT": PROGRAM,
        "MAKEFLAGS": "",
        "MAKELEVEL": "0",
        "GPUS": str(gpu_count()),
    }
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            process = subprocess.Popen(
                stage.command, stdout=output, stderr=output, env=environment, start_new_session=True
            )
        except OSError as error:
            return Outcome(stage, "FAILED: did not start", 0, str(error))
        try:
            status = process.wait(min(stage.seconds, seconds_left))
            result = f"FAILED: status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            result = "FAILED: out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever it started
            process.wait()
        output.seek(0)
        return Outcome(stage, result, time.monotonic() - started, output.read())


def report(outcomes: list[Outcome]) -> str:
    lines = ["# GPU check", "", "| stage | result | seconds |", "| --- | --- | --- |"]
    lines += [f"| {o.stage.name} | {o.result} | {o.seconds:.0f} |" for o in outcomes]
    for o in outcomes:
        shown = o.output.splitlines()[-TAIL_LINES if o.result == "passed" else -10 * TAIL_LINES :]
        lines += ["", f"## {o.stage.name}: {o.result}", "", f"    $ {' '.join(o.stage.command)}"]
        lines += [f"    {line}" for line in shown]
    return "\n".join(lines) + "\n"


def check(all_stages: list[Stage], path: Path, seconds: float) -> bool:
    """The report is rewritten after each stage, so that it survives an interruption."""
    deadline = time.monotonic() + seconds
    path.parent.mkdir(parents=True, exist_ok=True)
    outcomes = []
    for stage in all_stages:
        outcomes.append(run(stage, deadline - time.monotonic()))
        print(f"{stage.name:40} {outcomes[-1].seconds:4.0f} s  {outcomes[-1].result}", flush=True)
        path.write_text(report(outcomes), encoding="utf-8")
    print(f"Report: {path}")
    return not any(o.result.startswith("FAILED") for o in outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="data/tinyshakespeare.txt", help="a copy of tiny Shakespeare")
    parser.add_argument("--report", type=Path, default=Path("out/gpu-check.md"))
    parser.add_argument("--seconds", type=float, default=470, help="for all stages together")
    parser.add_argument("--only", default="", help="the build, and the stages whose names hold this text")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        chosen = [s for s in stages(args.data, Path(scratch)) if args.only in s.name or s.name == "build"]
        sys.exit(0 if check(chosen, args.report, args.seconds) else 1)


if __name__ == "__main__":
    main()
