"""Whole runs on a simulated GPU whose cuBLASLt has no algorithm for their products."""

import pytest
from test_device import ODD, QUICK, ROUND, TOLERANCES, assert_follows
from test_simulated import machine

ODD_SHAPES, ALL, AT_THE_CALL = 1, 2, 3


@pytest.mark.parametrize(
    ("refusal", "recipe", "model", "tolerance"),
    [(ODD_SHAPES, "fp16", ODD, "fp16"), (ALL, "fp8", ROUND, "fp8"), (AT_THE_CALL, "fp8_block", ROUND, "fp8")],
    ids=["odd shapes", "all", "at the call"],
)
def test_the_run_goes_on_and_says_so_once(train, refusal, recipe, model, tolerance):
    """Step 2 is captured, where the library may not be asked again, and step 3 is replayed."""
    flags = f"--recipe {recipe} --steps 3 {QUICK} --device"
    gpu = train(flags, "cuda", model=model, env=machine(refusal=refusal, report=1))
    assert gpu.stderr.count("has no algorithm") == 1
    assert ("simulator: cublasLtMatmul " in gpu.stderr) == (refusal != ALL)
    assert_follows(gpu, train(flags, "cpu", model=model), TOLERANCES[tolerance])
