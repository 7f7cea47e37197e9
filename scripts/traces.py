"""Reads the gradients in a run's tensors.jsonl, and knows the ranges of their formats."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from runs import FIGURE, NUMBER, Record, Run, RunError, has, read_lines

TRACE_FILE = "tensors.jsonl"
ALIASES = {"fp32": "e8m23", "tf32": "e8m10", "fp16": "e5m10", "bf16": "e8m7"}
OCP_LARGEST = {"e4m3": 448, "e3m2": 28, "e2m3": 7.5, "e2m1": 6}  # their top exponent holds numbers too


@dataclass(frozen=True)
class Range:
    """In powers of two. Rounding to nearest makes zero of all below `flush`, half the smallest subnormal."""

    flush: int
    normal: int
    largest: float


@cache
def range_of(format_name: str) -> Range | None:
    match = re.fullmatch(r"e([2-8])m(\d\d?)", ALIASES.get(format_name, format_name))
    if not match:
        return None
    bias, mantissa_bits = 2 ** (int(match[1]) - 1) - 1, int(match[2])
    largest = OCP_LARGEST.get(format_name, 2.0**bias * (2 - 2.0**-mantissa_bits))
    return Range(flush=-bias - mantissa_bits, normal=1 - bias, largest=math.log2(largest))


@dataclass(frozen=True)
class Site:
    """One site at one step. Its values have `loss_scale` in them, and not yet `scale`."""

    name: str
    layer: int | None
    format: str
    range: Range
    amax: float
    loss_scale: float
    scale: float | None  # None with a scale per block
    flushed: float
    histogram: dict[int, float]

    @property
    def nonzero(self) -> float:
        return sum(self.histogram.values())

    @property
    def of_parameter(self) -> bool:
        return self.name.endswith((".grad_weight", ".grad_bias"))


Trace = dict[int, list[Site]]  # by step, ascending


def flushed_share(sites: list[Site]) -> float:
    """Of all their non-zero values; NaN if they have none."""
    nonzero = sum(site.nonzero for site in sites)
    return sum(site.flushed * site.nonzero for site in sites) / nonzero if nonzero else math.nan


def last_live_step(trace: Trace) -> int:
    """The last with a finite non-zero gradient, since a run that has diverged has none to draw."""
    return max((step for step, sites in trace.items() if any(s.nonzero for s in sites)), default=max(trace))


def is_site(line: Record) -> bool:
    return (
        has(line, step=int, tensor=str, layer=(int, type(None)), format=str, histogram=dict)
        and has(line, amax=FIGURE, loss_scale=NUMBER, scale=FIGURE, flushed=NUMBER)
        and line["loss_scale"] > 0
        and (line.get("amax") or 0) >= 0
        and (line.get("scale") is None or line["scale"] > 0)
    )


def is_traced(run: Run) -> bool:
    path = run.folder / TRACE_FILE
    return path.is_file() and path.stat().st_size > 0


def read_trace(run: Run, pattern: str = "*") -> Trace:
    """The gradient sites that match a shell pattern. It is empty until the first step has been written."""
    path = run.folder / TRACE_FILE
    steps: dict[int, dict[str, Site]] = {}
    for line in read_lines(path, is_site, "a site of a train_gpt trace"):
        name = line["tensor"]
        if ".grad_" not in name or not fnmatchcase(name, pattern):
            continue
        limits = range_of(line["format"])
        if limits is None:
            raise RunError(f"{path}: {name} has the unknown format {line['format']}")
        try:
            histogram = {int(exponent): float(count) for exponent, count in line["histogram"].items()}
        except (ValueError, TypeError) as error:
            raise RunError(f"{path}: the histogram of {name} is damaged") from error
        steps.setdefault(line["step"], {})[name] = Site(
            name=name,
            layer=line.get("layer"),
            format=line["format"],
            range=limits,
            amax=line.get("amax") or math.inf,
            loss_scale=line["loss_scale"],
            scale=line.get("scale"),
            flushed=line["flushed"],
            histogram=histogram,
        )
    if len(steps) == 1 and not run.steps:  # a step is logged after it is traced
        return {}
    whole = max(map(len, steps.values()), default=0)  # a step with fewer sites is still being written
    return {step: list(sites.values()) for step, sites in sorted(steps.items()) if len(sites) == whole}
