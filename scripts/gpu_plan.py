"""Prints what a training step launches on a GPU, by kernel and by product.

Without a GPU the launches are recorded and never run: the counts are facts, and the roofline is an estimate.
With --timed, the program is the one built for a real GPU, and measured times stand beside the plan.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
GPT2_124M = [f"--config={CONFIGS / 'gpt2_124m.json'}", "--vocab-size=50257", "--batch=32"]
GPT2_1558M = [f"--config={CONFIGS / 'gpt2_1558m.json'}", "--batch=8"]
MODELS = {"124m": GPT2_124M, "1558m": GPT2_1558M, "default": []}
PLANS = ("124m_bf16", "1558m_fp8", "1558m_fp8_block", "default_bf16")

# What an H100 SXM reaches at best, a second.
ROOFLINE_BYTES = 3.35e12
ROOFLINE_FLOPS = {
    "e4m3": 1500e12,
    "e5m2": 1500e12,
    "bf16": 750e12,
    "fp16": 750e12,
    "tf32": 375e12,
    "fp32": 60e12,
}
ROOFLINE_ATTENTION_FLOPS = 290e12


def flags_of(plan: str) -> list[str]:
    """A plan's name is a model's and a recipe's."""
    model, _, recipe = plan.partition("_")
    if model not in MODELS or not recipe:
        sys.exit(f"gpu_plan: '{plan}' is not MODEL_RECIPE, where MODEL is one of {', '.join(MODELS)}")
    return [*MODELS[model], f"--recipes={recipe}"]


def record(program: Path, flags: list[str], timed: bool = False) -> Json:
    """What bench/launches.c says of one recipe."""
    environment = os.environ if timed else os.environ | {"SIMULATED_DRY": "1"}
    command = [str(program), *flags, *([] if timed else ["--untimed"])]
    done = subprocess.run(command, stdout=subprocess.PIPE, env=environment)
    if done.returncode:
        sys.exit(f"gpu_plan: {' '.join(command)} ended with status {done.returncode}")
    return dict(json.loads(done.stdout))


def roofline_ms(launch: Json) -> float:
    product = launch.get("product")
    rate = ROOFLINE_FLOPS.get(product["a"], ROOFLINE_FLOPS["e4m3"]) if product else ROOFLINE_ATTENTION_FLOPS
    return float(1e3 * max(launch["bytes"] / ROOFLINE_BYTES, launch["flops"] / rate))


@dataclass
class Total:
    launches: int
    bytes: int
    flops: int
    roofline_ms: float
    ms: float  # 0 unless it was measured

    @staticmethod
    def of(launches: list[Json]) -> Total:
        moved, flops, ms = (sum(each.get(key, 0) for each in launches) for key in ("bytes", "flops", "ms"))
        return Total(len(launches), round(moved), round(flops), sum(map(roofline_ms, launches)), ms)

    def row(self) -> str:
        plan = f"{self.launches:6} {self.bytes / 1e9:8.3f} {self.flops / 1e12:7.3f} {self.roofline_ms:9.3f}"
        if not self.ms:
            return plan
        return f"{plan} {self.ms:9.3f} {self.bytes / self.ms / 1e6:6.0f} {self.flops / self.ms / 1e9:7.0f}"


def describe(product: Json) -> str:
    extras = "".join(f" +{extra}" for extra in ("bias", "addend") if product[extra])
    unaligned = f" ALIGNED TO {product['alignment']}" if product["alignment"] < 16 else ""
    return "{M}x{N}x{K} {layout} {a}.{b}>{out}".format(**product) + extras + unaligned


def totals_by(key: Callable[[Json], str], launches: Iterable[Json]) -> dict[str, Total]:
    """The costliest first."""
    groups: dict[str, list[Json]] = {}
    for launch in launches:
        groups.setdefault(key(launch), []).append(launch)
    totals = {name: Total.of(group) for name, group in groups.items()}
    return dict(sorted(totals.items(), key=lambda item: -(item[1].ms or item[1].roofline_ms)))


def table(heading: str, totals: dict[str, Total]) -> list[str]:
    width = max(map(len, [heading, *totals]))
    measured = f" {'ms':>9} {'GB/s':>6} {'TFLOP/s':>7}" if any(total.ms for total in totals.values()) else ""
    header = f"{heading:{width}} {'calls':>6} {'GB':>8} {'TFLOP':>7} {'roofline*':>9}{measured}"
    return [header, *(f"{name:{width}} {total.row()}" for name, total in totals.items())]


def step_tables(launches: list[Json]) -> list[str]:
    kernels = totals_by(lambda launch: launch["name"], launches) | {"all": Total.of(launches)}
    products = totals_by(lambda launch: describe(launch["product"]), (x for x in launches if "product" in x))
    return [*table("kernel", kernels), *table("product, MxNxK", products)]


def mean_step_ms(plan: Json) -> float:
    """With the counted steps in their usual share."""
    plain, counted = plan["plain"]["graph_ms"], plan["counted"]["graph_ms"]
    return float(plain + (counted - plain) / plan["count_every"])


def headline(name: str, plan: Json) -> str:
    plain, counted = plan["plain"], plan["counted"]
    line = f"{name}: {plan['tokens']} tokens a step in {plan['memory_bytes'] / 1e9:.1f} GB"
    if "graph_ms" not in plain:
        return f"{line}; {len(plain['launches'])} launches, and {len(counted['launches'])} in a counted step"
    skipped = " THE UPDATE WAS SKIPPED" if plain["skipped"] or counted["skipped"] else ""
    return (
        f"{line}; its graph takes {plain['graph_ms']:.3f} ms, and {counted['graph_ms']:.3f} counted: "
        f"{1e3 * plan['tokens'] / mean_step_ms(plan):.0f} tokens/s{skipped}"
    )


def summary(plan: Json, detailed: bool) -> Json:
    total = Total.of(plan["plain"]["launches"])
    return {"launches": total.launches, "bytes": total.bytes, "flops": total.flops} | (
        plan if detailed else {}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `train_gpt bench`'s.")
    parser.add_argument("plans", nargs="*", default=PLANS, help=f"MODEL_RECIPE; [{' '.join(PLANS)}]")
    parser.add_argument("--program", type=Path, required=True, help="bench/launches.c, built")
    parser.add_argument("--timed", action="store_true", help="run the launches, and time them")
    parser.add_argument("--counted", action="store_true", help="tabulate a counted step instead")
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
