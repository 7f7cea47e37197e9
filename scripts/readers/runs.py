"""Reads what train_gpt writes: a run's folder, its log, or a comparison's folder of runs."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LOG_FILE = "log.jsonl"
Record = dict[str, Any]
NUMBER = (int, float)
NUMBER_OR_NULL = (int, float, type(None))  # train_gpt writes an infinity or a NaN as null.


class RunError(Exception):
    """A path holds no run, or a damaged one. The message names the cause."""


@dataclass(frozen=True)
class Run:
    folder: Path
    recipe: str
    shrink: float
    seed: int
    settings: Record
    steps: list[Record]

    def series(self, key: str) -> list[float]:
        """Returns one value per step, with NaN where the log has none."""
        return [math.nan if line.get(key) is None else float(line[key]) for line in self.steps]


def has(record: object, **types: type | tuple[type, ...]) -> bool:
    """Checks that the record is a JSON object whose keys have those types. A missing key counts as null."""
    return isinstance(record, dict) and all(isinstance(record.get(key), kind) for key, kind in types.items())


def read_json(path: Path, is_valid: Callable[[Any], bool], what: str) -> Record:
    try:
        record: Record = json.loads(path.read_text(encoding="utf-8-sig", errors="replace"))
    except OSError as error:
        raise RunError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise RunError(f"{path} is not {what}: {error}") from error
    if not is_valid(record):
        raise RunError(f"{path} is not {what}")
    return record


def read_lines(path: Path, is_valid: Callable[[Any], bool], what: str) -> Iterator[Record]:
    """Yields the records of a JSON Lines file. It skips a last line that is still being written."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, text in enumerate(file, start=1):
                try:
                    line = json.loads(text)
                except ValueError:
                    if not text.endswith("\n") or not text.strip():
                        continue
                    line = None
                if not is_valid(line):
                    raise RunError(f"{path}, line {number}: not {what}")
                yield line
    except OSError as error:
        raise RunError(f"cannot read {path}: {error.strerror}") from error


def is_step(line: object) -> bool:
    metrics = ("loss", "val_loss", "zero_grad_fraction", "nan_count", "loss_scale", "skipped")
    return has(line, step=NUMBER, **dict.fromkeys(metrics, NUMBER_OR_NULL))


def read_settings(path: Path) -> Record:
    return read_json(path, has, "a file of settings") if path.exists() else {}


def read_run(log: Path) -> Run:
    """Reads a log and its settings. If there is no run.json, the folder's name stands in for the recipe."""
    folder, path = log.resolve().parent, log.with_name("run.json")
    settings = read_settings(path)
    try:
        recipe = str(settings.get("about", {}).get("recipe") or settings.get("recipe", folder.name))
        shrink, seed = float(settings.get("loss_shrink", 1)), int(settings.get("seed", 0))
    except (ValueError, TypeError, AttributeError) as error:
        raise RunError(f"{path} is damaged: {error}") from error
    steps = list(read_lines(log, is_step, "a step of a train_gpt log"))
    return Run(folder, recipe, shrink, seed, settings, steps)


def find_logs(path: Path) -> list[Path]:
    if path.name in ("run.json", "summary.json", "compare.json") and path.is_file():
        path = path.parent
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise RunError(f"{path} does not exist")
    logs = [path / LOG_FILE] if (path / LOG_FILE).exists() else sorted(path.glob(f"[!.]*/{LOG_FILE}"))
    if not logs:
        raise RunError(f"{path} holds no run: there is no {LOG_FILE} in it or in its folders")
    return logs


def read_runs(paths: list[Path]) -> list[Run]:
    logs = dict.fromkeys(log.resolve() for path in paths for log in find_logs(path))
    return [read_run(log) for log in logs]
