"""Draws the share of the gradients that their casts flush to zero, by layer and step."""

from __future__ import annotations

import math

from plots.figures import percent, plain, tiles
from readers.traces import Site, Trace, flushed_share

# isort: split
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

TICKS = (0, 0.01, 0.1, 0.25, 0.5, 1)
MOST_LABELS = 16


def low_precision(sites: list[Site]) -> list[Site]:
    """Drops the fp32 sites, unless all are fp32. They have no cast, and would dilute the fraction."""
    return [site for site in sites if site.format != "fp32"] or sites


def shares_by_layer(trace: Trace) -> dict[int | None, list[float]]:
    """Returns each layer's flushed fraction per step, or NaN if it has no finite non-zero value.

    The output head has the key None, and comes last.
    """
    shares: dict[int | None, list[float]] = {}
    layers = dict.fromkeys(site.layer for sites in trace.values() for site in sites)
    for layer in layers:
        shares[layer] = [
            flushed_share(low_precision([s for s in sites if s.layer == layer])) for sites in trace.values()
        ]
    return shares


def worst_of(trace: Trace) -> str:
    flushed, step, name = max((s.flushed, -step, s.name) for step, sites in trace.items() for s in sites)
    return f"worst: {name}, {percent(flushed)} at step {-step}" if flushed else "nothing is flushed"


def draw_map(axes: Axes, trace: Trace) -> None:
    steps, shares = list(trace), shares_by_layer(trace)
    middles = [(a + b) / 2 for a, b in zip(steps, steps[1:])]
    mesh = axes.pcolormesh(
        [steps[0] - 0.5, *middles, steps[-1] + 0.5],
        [row - 0.5 for row in range(len(shares) + 1)],
        list(shares.values()),
        cmap=colormaps["YlOrRd"].with_extremes(bad="#BBBBBB"),
        norm=PowerNorm(0.5, 0, 1),  # every plot has this scale, on which 1% is visible
        rasterized=True,
    )
    labels = ["head" if layer is None else str(layer) for layer in shares]
    rows = range(len(labels) - 1, -1, -math.ceil(len(labels) / MOST_LABELS))
    axes.set_yticks(rows, [labels[row] for row in rows])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    has_gaps = any(math.isnan(share) for row in shares.values() for share in row)
    axes.set_xlabel("step (grey: every value is zero, infinite or NaN already)" if has_gaps else "step")
    axes.set_ylabel("layer")
    axes.set_title(plain(worst_of(trace)), loc="left", fontsize=10)
    bar = axes.figure.colorbar(mesh, ax=axes, label="non-zero gradients flushed")
    bar.set_ticks(TICKS, labels=[percent(tick) for tick in TICKS])


def underflow_figure(titles: list[str], traces: list[Trace]) -> Figure:
    figure, parts = tiles(len(traces), 7.5, 3.4)
    for part, title, trace in zip(parts, titles, traces):
        draw_map(part.add_subplot(), trace)
        part.suptitle(plain(title), fontsize=11, fontweight="bold")
    return figure
