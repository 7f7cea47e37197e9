"""Skipped steps, the loss scaler, and the ways that a run ends early."""

import os
import pty
import resource
import signal
import subprocess
import time

import pytest
from safetensors.numpy import load_file

from program import ODD_MODEL, PROGRAM, RECIPES, Result


@pytest.mark.parametrize(
    ("flags", "scales"),
    [
        ("--growth-interval 3", [1024, 1024, 1024, 2048, 1024, 1024, 1024]),
        ("--growth-interval 5", [1024, 1024, 1024, 1024, 512, 512, 512]),
        (
            "--growth-interval 2 --growth-factor 4 --backoff-factor 0.125",
            [1024, 1024, 4096, 4096, 512, 512, 2048],
        ),
    ],
)
def test_the_scaler_follows_gradscaler(train, flags, scales):
    run = train(f"--recipe FP16+Scaler --steps 7 --loss-scale 1024 --inject overflow@4 {flags}")
    assert run.column("loss_scale") == scales
    assert run.column("skipped") == [step == 4 for step in range(1, 8)]
    assert (run.log[3]["inf_count"], run.log[3]["grad_norm"]) == (1, None)


def test_a_scale_that_is_too_high_backs_off_by_itself(train):
    run = train(f"--recipe fp16_scaler --loss-scale {2**40} --steps 40")
    assert run.log[0]["skipped"] and run.log[0]["nan_count"] > 0
    assert not run.log[-1]["skipped"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_skipped_step_changes_nothing_and_is_shown(train, recipe):
    short = train(f"--recipe {recipe} --steps 2")
    skipping = train(f"--recipe {recipe} --steps 4 --inject overflow@3,overflow@4 --json")
    assert skipping.weights == short.weights
    assert skipping.stderr.count("skipped:") == 2
    assert '"skipped_steps":\t2' in skipping.stdout


def test_skips_do_not_move_the_schedule(train):
    run = train("--steps 7 --lr 0.01 --warmup 10 --inject overflow@1-3,4,5")
    assert run.column("lr")[5:] == pytest.approx([0.001, 0.002])


def test_endless_overflow_stops_the_run_with_a_positive_scale(train):
    run = train("--recipe fp16_scaler --steps 500 --inject overflow@1-500", status=3)
    assert len(run.log) == 50
    assert run.log[-1]["loss_scale"] == 2**-14
    assert "50 skipped steps in a row" in run.stderr
    assert run.json("run.json")["about"]["ended"] == "stopped"


def test_only_skips_in_a_row_count_and_the_last_step_exits_with_0(train):
    assert len(train("--steps 6 --max-skips 3 --inject overflow@1,2,4,5,6").log) == 6


def test_a_diverging_run_writes_strict_json_and_names_the_pass(train):
    run = train("--recipe fp16 --lr 1e4 --steps 30 --max-skips 5 --eval-every 1", status=3)
    assert run.log[-1]["loss"] is None and run.log[-1]["val_loss"] is None
    assert "forward pass" in run.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("command", ["train", "compare"])
def test_an_interrupt_keeps_the_log_and_the_weights(tmp_path, text, number, command):
    out = tmp_path / "out"
    folder = out / "fp32_shrink1_seed0" if command == "compare" else out
    arguments = [PROGRAM, command, "--data", text, "--out", out, "--steps", "1e9", *ODD_MODEL.split()]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        log = folder / "log.jsonl"
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.01)
        process.send_signal(number)
    assert process.returncode == 130
    run = Result(130, "", "", folder)
    about = run.json("run.json")["about"]
    assert (about["ended"], about["steps_done"]) == ("interrupted", len(run.log))
    assert "wte.weight" in load_file(folder / "model.safetensors")


def test_a_failed_write_is_status_1_and_leaves_no_half_file(train):
    run = train(status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000)))
    assert "cannot write" in run.stderr and ".safetensors" in run.stderr
    files = sorted(path.name for path in run.out.rglob("*") if path.is_file())
    assert files == ["events.jsonl", "log.jsonl", "run.json"]
    assert run.json("run.json")["about"]["ended"] == "failed"


def test_a_model_too_large_is_refused_with_its_exact_size(refused):
    layers, width, context, vocab = 3200, 4096, 2048, 50257
    count = layers * (12 * width**2 + 13 * width) + (2 * vocab + context + 2) * width + vocab
    message = refused(
        f"--layers {layers} --width {width} --heads 32 --context {context} --vocab-size {vocab}"
    )
    assert f"{count} parameters" in message
    assert int(message.split("needs ")[1].split()[0]) > 16 * count


def test_sizes_past_64_bits_do_not_wrap_round(refused):
    assert "more than" in refused(f"--width {2**20} --heads 1 --batch {2**24} --context 8192 --layers 9000")


def test_a_terminal_gets_a_bar_and_a_pipe_does_not(train, tmp_path, text):
    assert "\r" not in train().stderr
    reader, terminal = pty.openpty()
    arguments = [PROGRAM, "--data", text, "--out", tmp_path / "tty", "--steps", "3", *ODD_MODEL.split()]
    subprocess.run(arguments, stdout=subprocess.DEVNULL, stderr=terminal, check=True, env={"TERM": "xterm"})
    shown = os.read(reader, 65536).decode()
    os.close(reader)
    os.close(terminal)
    assert "] 3/3" in shown and "left" in shown
