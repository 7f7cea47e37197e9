"""Our rounding against ml_dtypes', and our MX casts against gfloat's."""

import json
import subprocess

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest

from program import PROGRAM, execute

DTYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e3m4": ml_dtypes.float8_e3m4,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


@pytest.mark.parametrize("name", DTYPES)
def test_every_code_every_midpoint_and_random_values(name):
    dtype = DTYPES[name]
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=f"u{np.dtype(dtype).itemsize}")
    with np.errstate(all="ignore"):
        values = codes.view(dtype).astype(np.float32)
        finite = np.unique(values[np.isfinite(values)]).astype(np.float64)
        edges = np.array([1.5 * finite[-1] - 0.5 * finite[-2], np.inf])
        points = np.concatenate([finite, (finite[1:] + finite[:-1]) / 2, edges, -edges]).astype(np.float32)
        random = np.random.default_rng(0).integers(2**32, size=50000, dtype=np.uint32).view(np.float32)
        inputs = np.concatenate(
            [points, np.nextafter(points, np.float32(0)), np.nextafter(points, 2 * points), random]
        )
        inputs = inputs[~np.isnan(inputs)]
        want = inputs.astype(dtype)
    text = " ".join(float(value).hex() for value in inputs)
    rows = json.loads(execute(["formats", "round", name, "--json"], None, input=text).stdout)
    np.testing.assert_array_equal([float(row["value"]) for row in rows], want.astype(np.float64))
    numbers = ~np.isnan(want.astype(np.float32))
    np.testing.assert_array_equal(
        np.array([int(row["bits"], 16) for row in rows])[numbers], want.view(codes.dtype)[numbers]
    )


@pytest.mark.parametrize("name", ["mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e3m2", "mxfp6_e2m3", "mxfp4_e2m1"])
def test_mx_blocks(name):
    """The standard's scale is the floor. Rounded up, the scale is computed here and the cast is gfloat's."""
    info = getattr(gfloat.formats, f"format_info_{name}")
    generator = np.random.default_rng(1)
    blocks = (generator.standard_t(3, (200, 32)) * np.exp2(generator.integers(-40, 40, (200, 1)))).astype(
        np.float32
    )

    def upwards(_, values):
        return 2.0 ** np.ceil(np.log2(np.abs(values).max() / info.etype.max))

    for rounding, scale in (("floor", gfloat.compute_scale_amax), ("up", upwards)):
        command = [PROGRAM.parent / "build/release/test/crosscheck/mx_cast", name[-4:], rounding]
        got = subprocess.run(command, input=blocks.tobytes(), capture_output=True, check=True).stdout
        want = [gfloat.quantize_block(info, block.astype(np.float64), scale) for block in blocks]
        np.testing.assert_array_equal(np.frombuffer(got, np.float32).reshape(blocks.shape), want)
