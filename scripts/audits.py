"""Reads what `train_gpt audit --json` prints."""

from __future__ import annotations

from pathlib import Path

from figures import scale_label
from runs import FIGURE, NUMBER, Record, has, read_json

STATES = ("underflow", "safe", "overflow")


def is_scale(point: Record) -> bool:
    return (
        has(point, loss_scale=NUMBER, state=str, relative_error=FIGURE)
        and point["loss_scale"] > 0
        and point["state"] in STATES
    )


def is_recipe(row: Record) -> bool:
    return (
        has(row, recipe=str, loss_scale=NUMBER, cosine=FIGURE, relative_error=FIGURE, scales=list)
        and has(row, sites=(list, type(None)))
        and row["loss_scale"] > 0
        and len(row["scales"]) > 0
        and all(map(is_scale, row["scales"]))
        and all(has(site, tensor=str, format=str, relative_error=FIGURE) for site in row.get("sites") or [])
        and (row.get("window") is None or has(row["window"], min=NUMBER, max=NUMBER))
    )


def is_audit(audit: Record) -> bool:
    return (
        has(audit, model=str, loss_shrink=NUMBER, batches=int, recipes=list)
        and all(map(is_recipe, audit["recipes"]))
        and (
            audit.get("suggestion") is None
            or has(audit["suggestion"], file=str, format=str, relative_error=FIGURE, work_share=NUMBER)
        )
    )


def read_audit(path: Path) -> Record:
    return read_json(path, is_audit, "the output of `train_gpt audit --json`")


def window_label(row: Record) -> str:
    window = row.get("window")
    if window and all(point["state"] == "safe" for point in row["scales"]):
        return "all that were tried"  # the ends are the search's, not the recipe's
    return f"{scale_label(window['min'])} to {scale_label(window['max'])}" if window else "none"
