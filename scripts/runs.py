"""Reads what train_gpt writes: a run's folder, its log, or a comparison's folder of runs."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LOG_FILE = "log.jsonl"


class RunError(Exception):
    """A path holds no run, or a damaged one. The message names the cause."""


@dataclass(frozen=True)
class Run:
    folder: Path
    recipe: str
    shrink: float
    seed: int
    steps: list[dict[str, Any]]

    def series(self, key: str) -> list[float]:
        """A value per step, NaN where the log has none."""
        return [math.nan if line.get(key) is None else float(line[key]) for line in self.steps]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except (OSError, UnicodeError) as error:
        raise RunError(f"cannot read {path}: {error}") from error


def is_step(line: object) -> bool:
    if not isinstance(line, dict) or line.get("step") is None:
        return False
    figures = ("step", "loss", "zero_grad_fraction", "nan_count", "loss_scale", "skipped")
    return all(line.get(key) is None or isinstance(line[key], (int, float)) for key in figures)


def read_log(path: Path) -> list[dict[str, Any]]:
    texts = read_text(path).split("\n")
    steps = []
    for number, text in enumerate(texts, start=1):
        try:
            line = json.loads(text)
        except ValueError:
            if number == len(texts) or not text.strip():  # a line with no end is still being written
                continue
            line = None
        if not is_step(line):
            raise RunError(f"{path}, line {number}: not a step of a train_gpt log")
        steps.append(line)
    return steps


def read_run(log: Path) -> Run:
    """A log that was copied without its run.json is named after its folder."""
    folder, path = log.resolve().parent, log.with_name("run.json")
    try:
        settings = json.loads(read_text(path)) if path.exists() else {}
        recipe = str(settings.get("about", {}).get("recipe") or settings.get("recipe", folder.name))
        shrink, seed = float(settings.get("loss_shrink", 1)), int(settings.get("seed", 0))
    except (ValueError, TypeError, AttributeError) as error:
        raise RunError(f"{path} is damaged: {error}") from error
    return Run(folder, recipe, shrink, seed, read_log(log))


def find_logs(path: Path) -> list[Path]:
    if path.name in ("run.json", "summary.json", "compare.json") and path.is_file():
        path = path.parent
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise RunError(f"{path} does not exist")
    logs = [path / LOG_FILE] if (path / LOG_FILE).exists() else sorted(path.glob(f"*/{LOG_FILE}"))
    if not logs:
        raise RunError(f"{path} holds no run: there is no {LOG_FILE} in it or in its folders")
    return logs


def read_runs(paths: list[Path]) -> list[Run]:
    logs = dict.fromkeys(log.resolve() for path in paths for log in find_logs(path))
    return [read_run(log) for log in logs]
