"""Checks that a short comparison on tiny Shakespeare tells the project's story. Takes its folder."""

import json
import sys
from pathlib import Path

runs = json.loads(Path(sys.argv[1], "summary.json").read_text())["runs"]
assert len(runs) == 10
for run in runs:
    first = json.loads(Path(run["dir"], "log.jsonl").read_text().partition("\n")[0])
    assert 4.2 < first["loss"] < 4.5, first
    if (run["recipe"], run["loss_shrink"]) == ("fp16", 0.001):
        assert 0.35 < first["zero_grad_fraction"] < 0.55, first
        assert run["zero_grad_fraction"] > 0.8 and run["gap"] > 0.3 and run["verdict"] != "ok", run
    else:
        assert run["zero_grad_fraction"] < 0.01 and abs(run["gap"]) < 0.02 and run["verdict"] == "ok", run
print("The comparison shows fp16 failing at shrink 1e-3, and every other run following fp32.")
