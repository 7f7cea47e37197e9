"""Random histories of stops, kills, full disks, moves and extensions end like an unbroken run.

`pytest test/cli/test_histories.py --histories 2000` runs more of them.
"""

import functools
import random
import signal
from dataclasses import dataclass

import pytest

from faults import TINY
from program import Result, sample_text

EVAL_EVERY = 4
SCENARIOS = [
    "--recipe bf16 --checkpoint-every 0",
    "--recipe fp8 --checkpoint-every 3 --checkpoint-keep 1 --trace-every 5",
    "--recipe fp16_scaler --checkpoint-every 4 --growth-interval 3 --inject overflow@5,6",
    "--recipe fp16 --checkpoint-every 2 --loss-shrink 1e-6",
    "--recipe bf16_pure --checkpoint-every 5 --lr 1e-5",
    "--recipe bf16_adam8 --checkpoint-every 4 --schedule cosine --decay-steps 15 --warmup 3",
    "--recipe nvfp4 --checkpoint-every 3 --rewind-on-spike --inject spike@9,spike@15 --rewind-lr-factor 0.5",
    "--recipe mine.json --checkpoint-every 4 --rewind-on-spike --inject spike@11",
    "--recipe fp32 --checkpoint-every 6 --inject spike@10",
]
STATUSES = {"stop": {0, 130}, "kill": {0, -signal.SIGKILL}, "full disk": {0, 1}, "none": {0}}


@dataclass(frozen=True)
class Job:
    command: str
    flags: str
    steps: int

    def call(self, folder):
        own = ["--shrinks", 1] * (self.command == "compare" and "--loss-shrink" not in self.flags)
        settings = [*TINY, "--data", "text.txt", "--eval-every", EVAL_EVERY, *self.flags.split(), *own]
        if any((folder / name).exists() for name in ("run.json", "compare.json")):
            return [self.command, "--resume", folder, "--steps", self.steps]
        return [self.command, *settings, "--steps", self.steps, "--out", folder]

    def runs(self, folder):
        folders = [folder] if self.command == "train" else sorted(folder.glob("*_seed0"))
        return [Result(0, "", "", run) for run in folders]


def outcome(run, extended):
    """A run's last step also validates and looks for alarms, so an extended run may have more of both."""
    log, weights = run.outcome
    for line in log:
        if extended and line["step"] % EVAL_EVERY:
            line.pop("val_loss", None)
    trace = run.trace if (run.out / "tensors.jsonl").exists() else None
    return log, weights, trace, None if extended else (run.alarms, run.json("run.json")["about"]["alarms"])


def verdicts(folder):
    rows = Result(0, "", "", folder).json("summary.json")["runs"]
    return [(r["recipe"], r["ended"], r["steps"], r["verdict"], round(r["final_loss"], 9)) for r in rows]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    (folder / "text.txt").write_text(sample_text(40), encoding="utf-8")
    (folder / "mine.json").write_text('{"base": "bf16_sr"}')
    return folder


@pytest.fixture(scope="module")
def unbroken(home, faults, tmp_path_factory):
    @functools.cache
    def run(job):
        folder = tmp_path_factory.mktemp("unbroken")
        return folder, len(faults.changes(job.call(folder), home))

    return run


def check_status(job, folder, event, status, said):
    has_nothing_to_save = event == "stop" and "nothing to do" in said
    assert status in STATUSES[event] | ({-signal.SIGTERM} if has_nothing_to_save else set()), said
    assert ("File too large" in said) == (status == 1), said
    assert "warning" not in said or "damaged" not in said, said
    endings = [run.json("run.json")["about"] for run in job.runs(folder) if (run.out / "run.json").exists()]
    for about in endings:
        assert about["ended"] != "done" or about["status"] == 0
    if status == 130 and job.command == "train":
        assert endings[0]["ended"] == "interrupted"
    if status == 0:
        for run, about in zip(job.runs(folder), endings, strict=True):
            assert (about["ended"], about["steps_done"]) == ("done", job.steps)
            assert run.column("step") == list(range(1, job.steps + 1))


def test_a_history_ends_like_an_unbroken_run(history, home, faults, unbroken, tmp_path):
    chance = random.Random(history)
    job = first = Job(chance.choice(["train", "train", "compare"]), chance.choice(SCENARIOS), 13)
    folder, status = tmp_path / "start", None
    for turn in range(99):
        if status == 0 and (turn > 3 or chance.random() < 0.5):
            break
        if turn and job.steps < 23 and chance.random() < (0.7 if status == 0 else 0.1):
            job = Job(job.command, job.flags, job.steps + 5)
        if folder.exists() and chance.random() < 0.3:
            folder = folder.rename(tmp_path / f"moved, it's [{turn}]")
        event = chance.choice(["stop", "kill", "kill", "full disk"]) if turn < 6 else "none"
        fault = {
            "stop": {"signal": signal.SIGTERM},
            "kill": {"signal": signal.SIGKILL},
            "full disk": {"size": chance.choice([0, chance.randrange(4000), chance.randrange(30000)])},
        }.get(event, {})
        moment = chance.randint(1, unbroken(first)[1] // (1 + (turn > 0))) if fault else 0
        status, said = faults.run(job.call(folder), home, at=moment, **fault)
        check_status(job, folder, event, status, said)

    whole, extended = unbroken(job)[0], job != first
    for run, expected in zip(job.runs(folder), job.runs(whole), strict=True):
        assert outcome(run, extended) == outcome(expected, extended)
    if job.command == "compare":
        assert verdicts(folder) == verdicts(whole)
    assert not list(folder.rglob("*.tmp"))
