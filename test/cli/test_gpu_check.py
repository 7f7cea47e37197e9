"""The driver of `make gpu-check`, with stages of its own."""

from gpu_check import Stage, check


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
