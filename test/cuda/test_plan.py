"""What `make gpu-plan` records of a step at a real size. The budgets are counts, and not times."""

import json
import subprocess
import sys

import pytest

from gpu_plan import flags_of, record
from program import PROGRAM, ROOT

LAUNCHES = PROGRAM.with_name("launches")
MOST_LAUNCHES = {"124m_bf16": 380, "1558m_fp8": 1900, "default_bf16": 110}
MOST_BYTES = {"124m_bf16": 97e9, "1558m_fp8": 225e9, "1558m_fp8_block": 300e9}


def test_the_plan_keeps_its_budgets(tmp_path):
    out = tmp_path / "gpu-plan.json"
    command = [sys.executable, ROOT / "scripts/gpu_plan.py", "--program", LAUNCHES, "--out", out]
    assert "An estimate" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
    plans = json.loads(out.read_text())
    for name, most in MOST_LAUNCHES.items():
        assert plans[name]["launches"] <= most, name
    for name, most in MOST_BYTES.items():
        assert most / 2 < plans[name]["bytes"] <= most, name
    # Each weight of a product takes six flops a token. Attention adds a tenth.
    assert plans["124m_bf16"]["flops"] == pytest.approx(1.1 * 6 * 124e6 * 32 * 1024, rel=0.03)


@pytest.mark.parametrize("name", MOST_BYTES)
def test_large_models_take_the_fast_ways(name):
    launches = record(LAUNCHES, flags_of(name))["plain"]["launches"]
    assert all(launch["bytes"] > 0 for launch in launches), "a launch without bytes escapes the budget"
    products = [launch["product"] for launch in launches if "product" in launch]
    assert len(products) > 12 * 12 and all(product["alignment"] >= 16 for product in products)
    names = {launch["name"] for launch in launches}
    assert "attention forward" in names
    assert not [
        name for name in names if name.startswith(("operand staging", "block decoding", "round", "general"))
    ]
