"""The driver of `make gpu-check`, with stages of its own."""

import subprocess
import sys

import pytest

from gpu_check import Stage, check
from program import ROOT


def test_it_goes_on_past_every_kind_of_failure(tmp_path):
    stages = [
        Stage("fails", ["sh", "-c", "echo the cause; exit 3"], 60),
        Stage("hangs", ["sleep", "600"], 0.1),
        Stage("absent", [str(tmp_path / "absent")], 60),
        Stage("optional", ["false"], 60, "no_such_tool"),
        Stage("works", ["echo", "a figure"], 60),
    ]
    path = tmp_path / "report.md"
    assert not check(stages, path, 600)
    rows = [line.split(" | ")[1] for line in path.read_text().splitlines()[4:9]]
    failures = ["FAILED: status 3", "FAILED: out of time", "FAILED: did not start"]
    assert rows == [*failures, "skipped: no no_such_tool", "passed"]
    assert "\n    the cause\n" in path.read_text() and "\n    a figure\n" in path.read_text()
    assert check(stages[3:], path, 600)
    assert not check(stages[4:], path, 0)


def test_a_cause_is_printed_at_once_even_from_a_stage_that_is_cut_off(tmp_path, capsys):
    ready = tmp_path / "ready"
    stuck = f"trap 'echo last words; exit' INT; touch {ready}; while :; do sleep 0.05; done"
    assert not check([Stage("stuck", ["sh", "-c", stuck], 2)], tmp_path / "report.md", 600)
    assert ready.exists() and "out of time\n    last words\n" in capsys.readouterr().out


def test_lanes_run_side_by_side_and_a_stage_waits_for_those_it_names(tmp_path):
    def meeting(mine, other):
        return ["sh", "-c", f"cd {tmp_path}; touch {mine}; until [ -e {other} ]; do sleep 0.01; done"]

    late = ["sh", "-c", f"sleep 0.2; touch {tmp_path}/late"]
    stages = [
        Stage("left", meeting("left", "right"), 60, lane="left"),
        Stage("right", meeting("right", "left"), 60, lane="right"),
        Stage("late", late, 60, lane="right"),
        Stage("last", ["test", "-e", str(tmp_path / "late")], 60, after=("lat",)),
    ]
    assert check(stages, tmp_path / "report.md", 600)


def test_figures_that_cannot_be_read_fail_their_stage(tmp_path):
    stages = [Stage(text, ["echo", text], 60, digest=lambda out, _: f"{2 * int(out)} ms") for text in "4x"]
    assert not check(stages, tmp_path / "report.md", 600)
    report = (tmp_path / "report.md").read_text()
    assert "\n    8 ms\n" in report and "| x | FAILED: its output was not understood |" in report


def test_every_kernel_test_is_a_stage_from_any_folder_and_without_site_packages(tmp_path):
    def run(script, flag):
        command = [sys.executable, "-S", ROOT / f"scripts/{script}.py", flag]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    stages = run("gpu_check", "--list").splitlines()
    tested = {f"test_{stage.removeprefix('operations: ')}.c" for stage in stages}
    # The scalar rules in test_numerics.c use no back end.
    assert {path.name for path in ROOT.glob("test/kernels/test_*.c")} - tested == {"test_numerics.c"}
    assert "speed: 124m" in run("gpu_bench", "--list") and "--timed" in run("gpu_plan", "--help")


@pytest.mark.parametrize("script", ["gpu_check", "gpu_bench"])
def test_missing_inputs_are_named_before_anything_is_built(script, tmp_path):
    command = [sys.executable, f"scripts/{script}.py", "--data", tmp_path / "absent", "--results", tmp_path]
    done = subprocess.run(
        [*command, "--only", "compar", "real run"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 2 and not done.stdout and not list(tmp_path.iterdir())
    assert "absent: bring tiny Shakespeare" in done.stderr and "missing a stage named" in done.stderr
