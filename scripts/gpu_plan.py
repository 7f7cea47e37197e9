"""Prints what a training step launches on a GPU, by kernel and by matmul shape.

Without a GPU the launches are recorded and never run: the counts are facts, and the roofline is an estimate.
With --timed, the program is the one built for a real GPU, and measured times stand beside the plan.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from gpu.launches import MODELS, Json, Total, headline, step_tables

PLANS = ("124m_bf16", "1558m_fp8", "1558m_fp8_block", "default_bf16")


def flags_of(plan: str) -> list[str]:
    """Returns the flags for a plan, whose name is MODEL_RECIPE."""
    model, _, recipe = plan.partition("_")
    if model not in MODELS or not recipe:
        sys.exit(f"gpu_plan: '{plan}' is not MODEL_RECIPE, where MODEL is one of {', '.join(MODELS)}")
    return [*MODELS[model], f"--recipes={recipe}"]


def record(program: Path, flags: list[str], timed: bool = False) -> Json:
    """Runs the program built from bench/launches.c on one recipe, and returns its JSON."""
    environment = os.environ if timed else os.environ | {"SIMULATED_DRY": "1"}
    command = [str(program), *flags, *([] if timed else ["--untimed"])]
    done = subprocess.run(command, stdout=subprocess.PIPE, env=environment)
    if done.returncode:
        sys.exit(f"gpu_plan: {' '.join(command)} ended with status {done.returncode}")
    return dict(json.loads(done.stdout))


def summary(plan: Json, detailed: bool) -> Json:
    total = Total.of(plan["plain"]["launches"])
    return {"launches": total.launches, "bytes": total.bytes, "flops": total.flops} | (
        plan if detailed else {}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="It also takes `train_gpt bench` flags.")
    parser.add_argument("plans", nargs="*", default=PLANS, help=f"MODEL_RECIPE; [{' '.join(PLANS)}]")
    parser.add_argument("--program", type=Path, required=True, help="the program built from bench/launches.c")
    parser.add_argument("--timed", action="store_true", help="run the launches, and time them")
    parser.add_argument("--counted", action="store_true", help="show a step that also counts underflow")
    parser.add_argument("--out", type=Path, default=Path("out/gpu-plan.json"))
    args, flags = parser.parse_known_args()
    plans = {}
    for name in args.plans:
        plan = record(args.program, [*flags_of(name), "--seconds=1", *flags], args.timed)
        plans[name] = summary(plan, args.timed)
        tables = step_tables(plan["counted" if args.counted else "plain"]["launches"])
        print(headline(name, plan), *tables, "", sep="\n", flush=True)
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text(json.dumps(plans, indent=None if args.timed else 2) + "\n")
    print("* An estimate in ms, not a measurement: the least time at an H100's best rates.")
    print(f"Written: {args.out}")


if __name__ == "__main__":
    main()
