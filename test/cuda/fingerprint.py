"""What a recipe leaves in a run, in figures that another order of the sums does not change.

Two devices' losses differ by about as much as two recipes' do, since a rounding that falls the other way is
as large as the recipe's own. But the size of the whole error is stable, and so are the counts and the grids
that the stored values lie on.
"""

import numpy as np
from pytest import approx
from safetensors.numpy import load_file

ARRAYS = {"weights": "", "m": "state.adam_m.", "v": "state.adam_v.", "kahan": "state.kahan."}
# Each is a norm over thousands of roundings. One more rounding at a third of the sites would add 15%.
NORM_FACTOR = 1.35
FP32_NOISE = 1e-5


def flat_state(run):
    tensors = load_file(run.checkpoints[-1])
    names = sorted(name for name in tensors if not name.startswith("state."))
    return {
        array: np.concatenate([tensors[prefix + name].ravel() for name in names])
        for array, prefix in ARRAYS.items()
        if prefix + names[0] in tensors
    }


def narrowest_format(values):
    if not (values.view(np.uint32) & 0xFFFF).any():
        return "bf16"
    return "fp16" if (values.astype(np.float16) == values).all() else "fp32"


class Fingerprint:
    """Of a traced run, beside the same run in fp32."""

    def __init__(self, run, fp32):
        state, exact = flat_state(run), flat_state(fp32)["m"]
        self.weights = state["weights"]
        self.storage = {array: narrowest_format(values) for array, values in state.items()}
        self.loss_scales = run.column("loss_scale")
        self.sites = {(step, name): line for step, sites in run.trace.items() for name, line in sites.items()}
        self.formats = {site: line["format"] for site, line in self.sites.items()}
        self.norms = {
            # Adam's first moment is a sum of the gradients.
            "gradient error": np.linalg.norm(state["m"] - exact) / np.linalg.norm(exact),
            "compensation": np.linalg.norm(state.get("kahan", 0)),
        }


def share_tolerance(line):
    """A percent or so of the values lie within the sums' noise of a threshold.

    The gradient of a sequence's first query is zero in exact arithmetic, and so is all noise. With 7 tokens,
    that is 1 in 21 of the values at the sites that it passes through.
    """
    noisy = ".attn." in line["tensor"] and ".grad_" in line["tensor"]
    return 0.03 + 3 / line["count"] + noisy / 21


def differences(ours, theirs):
    """Only in what was measured. The formats' names come from the plan, whatever the kernels do."""
    for key in ("storage", "loss_scales"):
        if getattr(ours, key) != getattr(theirs, key):
            yield key, getattr(ours, key), getattr(theirs, key)
    for key, norm in ours.norms.items():
        smaller, larger = sorted((norm, theirs.norms[key]))
        if not larger <= NORM_FACTOR * smaller + FP32_NOISE:
            yield key, norm, theirs.norms[key]
    # An update's noise is a few percent of a bf16 gap, and changes as many of the weights.
    if ours.storage["weights"] == "bf16" and (equal := np.mean(ours.weights == theirs.weights)) < 0.85:
        yield "equal weights", equal
    for site, line in theirs.sites.items():
        for key in ("flushed", "subnormal", "saturated"):
            if not abs(ours.sites[site][key] - line[key]) <= share_tolerance(line):
                yield site, key, ours.sites[site][key], line[key]
        # A scale follows one value, which one flip of an E4M3 operand moves by an eighth at most.
        scales = ours.sites[site]["scale"] or 0, line["scale"] or 0  # blocks have none
        if scales[0] != approx(scales[1], rel=1 / 8):
            yield site, "scale", *scales
