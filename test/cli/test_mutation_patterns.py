"""`make test-mutations` takes too long for every change, but its patterns can be checked at once."""

import runpy

from program import ROOT


def test_each_fault_has_its_place_and_its_test():
    mutations = runpy.run_path(ROOT / "test/cuda/mutations.py")
    faults = list(mutations["faults"](ROOT / "kernels/cuda"))
    assert {fault.path.name for fault in faults} >= mutations["TESTS"].keys()
    assert all((ROOT / f"test/kernels/test_{test}.c").exists() for fault in faults for test in fault.tests)
