"""Reads how runs turned out: their alarms, their final metrics and a comparison's verdicts."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from readers.runs import NUMBER, NUMBER_OR_NULL, Record, Run, has, read_json, read_lines

LAST_STEPS = 50  # summary.json also averages over this many steps.
RUN_METRICS = ("steps", "final_loss", "val_loss", "zero_grad_fraction", "nan_count", "skipped_steps", "gap")


def is_event(event: Record) -> bool:
    return has(event, step=NUMBER, level=str, kind=str, message=str)


def read_alarms(run: Run) -> list[Record]:
    path = run.folder / "events.jsonl"
    events = read_lines(path, is_event, "an event of a train_gpt run") if path.exists() else []
    return [event for event in events if event["level"] != "info"]


def is_run_row(row: Record) -> bool:
    return has(row, recipe=str, loss_shrink=NUMBER, seed=NUMBER, **dict.fromkeys(RUN_METRICS, NUMBER_OR_NULL))


def is_recipe_row(row: Record) -> bool:
    return (
        has(
            row,
            recipe=str,
            loss_shrink=NUMBER,
            seeds=int,
            verdict=str,
            mean_gap=NUMBER_OR_NULL,
            seed_spread=NUMBER_OR_NULL,
        )
        and has(row, interval=(list, type(None)))
        and all(isinstance(end, NUMBER_OR_NULL) for end in row.get("interval") or [])
    )


def is_summary(summary: Record) -> bool:
    return (
        has(summary, runs=list, recipes=list)
        and all(map(is_run_row, summary["runs"]))
        and all(map(is_recipe_row, summary["recipes"]))
    )


def is_current(row: Record, run: Run) -> bool:
    """A run that was resumed on its own has moved past its row."""
    about = run.settings.get("about", {})
    return bool(
        row.get("ended") == about.get("ended", row.get("ended"))
        and row["steps"] == about.get("steps_done", row["steps"])
    )


def read_summary(folder: Path, runs: Iterable[Run] = ()) -> Record:
    """Reads what is still true of summary.json. A single run has none."""
    path = folder / "summary.json"
    if not path.exists():
        return {"runs": [], "recipes": []}
    summary = read_json(path, is_summary, "a comparison's summary")
    by_key = {(run.recipe, run.shrink, run.seed): run for run in runs}
    rows = [(row, by_key.get((row["recipe"], row["loss_shrink"], row["seed"]))) for row in summary["runs"]]
    outdated = {(run.recipe, run.shrink) for row, run in rows if run and not is_current(row, run)}

    def holds(row: Record) -> bool:  # Every gap also rests on the fp32 runs.
        return not outdated & {(row["recipe"], row["loss_shrink"]), ("fp32", row["loss_shrink"])}

    return {key: list(filter(holds, summary[key])) for key in ("runs", "recipes")}


def row_from_log(run: Run) -> Record:
    """Computes a run's row of summary.json from its log so far, without the gap to fp32 and the verdict."""
    evaluated = [line["val_loss"] for line in run.steps if "val_loss" in line]
    means = {"final_loss": "loss", "zero_grad_fraction": "zero_grad_fraction"}
    return {
        "recipe": run.recipe,
        "loss_shrink": run.shrink,
        "seed": run.seed,
        "ended": run.settings.get("about", {}).get("ended"),
        "steps": len(run.steps),
        "val_loss": evaluated[-1] if evaluated else None,
        "nan_count": sum(line.get("nan_count") or 0 for line in run.steps),
        "skipped_steps": sum(bool(line.get("skipped")) for line in run.steps),
        **{name: fmean(run.series(key)[-LAST_STEPS:]) for name, key in means.items() if run.steps},
    }


def run_rows(runs: list[Run], summary: Record) -> list[Record]:
    """Returns the summary's rows, and adds one for each run that the summary does not list yet."""
    known = {(row["recipe"], row["loss_shrink"], row["seed"]) for row in summary["runs"]}
    return [*summary["runs"], *(row_from_log(r) for r in runs if (r.recipe, r.shrink, r.seed) not in known)]
