#!/usr/bin/env python3
"""Plots training curves, with a column per --loss-shrink, a line per run and a colour per recipe."""

from __future__ import annotations

import argparse
import math
import sys
from collections import Counter
from functools import partial
from pathlib import Path

from plots.figures import add_out, in_order, plain, save, style_of, tidy, with_status
from readers.runs import Run, read_runs

# isort: split
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

ROWS = {
    "loss": "loss",
    "zero_grad_fraction": "zero gradients",
    "nan_count": "NaN gradients",
    "loss_scale": "loss scale",
}
DASHES = ("solid", "dashed", "dotted", "dashdot")


def labels_of(runs: list[Run]) -> list[str]:
    """Labels each run by its recipe. The seed or the folder is added where that would be ambiguous."""
    same_recipe = Counter((run.shrink, run.recipe) for run in runs)
    same_seed = Counter((run.shrink, run.recipe, run.seed) for run in runs)
    labels = []
    for run in runs:
        if same_seed[run.shrink, run.recipe, run.seed] > 1:
            labels.append(f"{run.recipe}, {run.folder.parent.name}/{run.folder.name}")
        elif same_recipe[run.shrink, run.recipe] > 1:
            labels.append(f"{run.recipe}, seed {run.seed}")
        else:
            labels.append(run.recipe)
    return labels


def isolated(values: list[float]) -> list[int]:
    """Returns the indices of finite values with no finite neighbour, which a line would not show."""
    finite = [False, *map(math.isfinite, values), False]
    return [i for i in range(len(values)) if finite[i : i + 3] == [False, True, False]]


def draw_run(column: list[Axes], run: Run, dash: str) -> Line2D:
    colour, width = style_of(run.recipe)
    steps = run.series("step")
    skipped = [i for i, line in enumerate(run.steps) if line.get("skipped")]
    for axes, key in zip(column, ROWS):
        values = run.series(key)
        (line,) = axes.plot(steps, values, color=colour, linewidth=width, linestyle=dash)
        line.set_drawstyle("steps-post" if key == "loss_scale" else "default")
        if alone := isolated(values):
            line.set(marker="o", markevery=alone)
        mark = partial(axes.scatter, marker="x", s=30 + 12 * width, color=colour, zorder=3, clip_on=False)
        on_line = [i for i in skipped if math.isfinite(values[i])]
        mark([steps[i] for i in on_line], [values[i] for i in on_line])
        at_top = [steps[i] for i in skipped if not math.isfinite(values[i])]  # there is no value to mark
        mark(at_top, [0.96] * len(at_top), transform=axes.get_xaxis_transform())
    return line


def finite_values(runs: list[Run], key: str) -> list[float]:
    return [value for run in runs for value in run.series(key) if math.isfinite(value)]


def set_scales(column: list[Axes], runs: list[Run]) -> None:
    loss, zeros, nans, scale = column
    losses = [value for value in finite_values(runs, "loss") if value > 0]
    if losses and max(losses) > 20 * min(losses):
        loss.set_yscale("log")
    zeros.set_ylim(-0.05, 1.05)
    zeros.yaxis.set_major_formatter(PercentFormatter(1))
    nans.set_yscale("symlog", linthresh=1)
    nans.set_ylim(-0.2, 3 * max([3, *finite_values(runs, "nan_count")]))
    scales = [1, *(value for value in finite_values(runs, "loss_scale") if value > 0)]
    scale.set_yscale("log", base=2)
    scale.set_ylim(min(scales) / 3, max(scales) * 3)
    scale.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    scale.set_xlim(0, max([1, *finite_values(runs, "step")]) * 1.02)
    for axes, label in zip(column, ROWS.values()):
        axes.set_ylabel(label)


def make_figure(runs: list[Run]) -> Figure:
    runs = in_order(runs)
    shrinks = sorted({run.shrink for run in runs}, reverse=True)
    figure = Figure(figsize=(2.5 + 4.5 * len(shrinks), 8.5), layout="constrained")
    heights = (2.4, 1.3, 0.8, 0.9)
    grid = figure.subplots(
        len(ROWS), len(shrinks), sharex=True, sharey="row", squeeze=False, height_ratios=heights
    )

    legend: dict[str, Line2D] = {}
    for run, label in zip(runs, labels_of(runs)):
        siblings = [r for r in runs if (r.shrink, r.recipe) == (run.shrink, run.recipe)]
        dash = DASHES[siblings.index(run) % len(DASHES)]
        legend[label] = draw_run(list(grid[:, shrinks.index(run.shrink)]), run, dash)
    if any(line.get("skipped") for run in runs for line in run.steps):
        legend["skipped step"] = Line2D([], [], color="black", marker="x", linestyle="")

    set_scales(list(grid[:, 0]), runs)
    for axes in grid.flat:
        tidy(axes)
    for top, bottom, shrink in zip(grid[0], grid[-1], shrinks):
        top.set_title(f"loss shrink {shrink:g}")
        bottom.set_xlabel("step")
    figure.align_ylabels()
    columns = max(1, min(len(legend), (40 + 45 * len(shrinks)) // (8 + max(map(len, legend)))))
    labels = [plain(label) for label in legend]
    figure.legend(legend.values(), labels, loc="outside upper center", ncols=columns, frameon=False)
    return figure


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="RUN_OR_COMPARISON", help="finished or still running"
    )
    add_out(parser)
    args = parser.parse_args(arguments)
    save(make_figure(read_runs(args.paths)), args.out)


if __name__ == "__main__":
    sys.exit(with_status(main, sys.argv[1:]))
