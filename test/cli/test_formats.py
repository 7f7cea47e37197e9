"""`train_gpt formats`, on worked values that were checked with ml_dtypes."""

import statistics
import subprocess
import sys

import pytest

from program import PROGRAM, ROOT, execute, strict_json


def formats(line, **options):
    return strict_json(execute(["formats", *line.split(), "--json"], None, **options).stdout)


ROUNDINGS = [  # input, fp16, bf16, e4m3, e5m2
    (3.14159265, 3.140625, 3.140625, 3.25, 3),
    (9.4, 9.39844, 9.375, 9, 10),
    (0.02, 0.0200043, 0.0200195, 0.01953125, 0.01953125),
    (257, 257, 256, 256, 256),
    (1000.1, 1000, 1000, "nan", 1024),
    (70000, "inf", 70144, "nan", "inf"),
    (4.5e-6, 4.47035e-6, 4.50015e-6, 0, 0),
    (1e-6, 1.01328e-6, 9.98378e-7, 0, 0),
    (3e-8, 2**-24, 3.00352e-8, 0, 0),
    (2e-8, 0, 2.00234e-8, 0, 0),
    (1e-9, 0, 9.96806e-10, 0, 0),
]


def test_rounding():
    inputs, *columns = zip(*ROUNDINGS)
    for name, column in zip(["fp16", "BF16", "e4m3", "e5m2"], columns):
        rows = formats(f"round {name} {' '.join(map(str, inputs))}")
        want = [
            value if isinstance(value, str) else pytest.approx(value, rel=3e-6, abs=0) for value in column
        ]
        assert [row["value"] for row in rows] == want


def test_bits_saturation_and_standard_input():
    assert formats("round fp32 -2.5") == [{"input": -2.5, "value": -2.5, "bits": "0xC0200000"}]
    assert [formats(f"round {name} 0.1")[0]["bits"] for name in ("fp16", "bf16", "e5m10")] == [
        "0x2E66",
        "0x3DCD",
        "0x2E66",
    ]
    assert [row["value"] for row in formats("round e4m3 1e9 -inf nan --saturate")] == [448, -448, "nan"]
    assert [row["value"] for row in formats("round e2m1", input="\ufeff100\r\n-5 0.25\n")] == [6, -4, 0]
    assert [row["value"] for row in formats("round e3m4 15.74 15.75 -1e9")] == [15.5, "inf", "-inf"]


def test_the_table():
    rows = {row["format"]: row for row in formats("table")}
    assert list(rows) == ["fp32", "tf32", "fp16", "bf16", "e4m3", "e5m2", "e3m2", "e2m3", "e2m1"]
    for name, limits in {
        "fp16": (65504, 2**-14, 2**-24),
        "bf16": (255 * 2**120, 2**-126, 2**-133),
        "e4m3": (448, 2**-6, 2**-9),
        "e5m2": (57344, 2**-14, 2**-16),
        "e3m2": (28, 0.25, 0.0625),
        "e2m3": (7.5, 1, 0.125),
        "e2m1": (6, 1, 0.5),
    }.items():
        assert (
            rows[name]["largest"],
            rows[name]["smallest_normal"],
            rows[name]["smallest_subnormal"],
        ) == tuple(map(float, limits))
    assert (rows["tf32"]["bits"], rows["tf32"]["epsilon"], rows["fp32"]["digits"]) == (19, 2**-10, 7.22)
    assert execute(["formats"], None).stdout.splitlines()[3].split()[:5] == ["fp16", "16", "5", "10", "65504"]


def test_decoding():
    fields = formats("decode fp16 0x2e66")
    assert [fields[key] for key in ("sign", "exponent", "mantissa", "kind", "exact")] == [
        0,
        11,
        614,
        "normal",
        "0.0999755859375",
    ]
    kinds = [
        formats(f"decode {code}")["kind"]
        for code in ("e4m3 0x80", "e4m3 0x1", "e4m3 0xFF", "e5m2 0x7C", "e2m1 0xF")
    ]
    assert kinds == ["zero", "subnormal", "nan", "inf", "normal"]


@pytest.mark.parametrize(
    ("name", "counts", "gaps"),
    [("fp16", [63488, 2, 2046], [2**-10, 0.5, 32]), ("bf16", [65280, 2, 254], [2**-7, 4, 256])],
)
def test_enumeration(name, counts, gaps):
    found = formats(f"enumerate {name}")
    assert [found[key] for key in ("finite", "inf", "nan")] == counts
    assert [
        next(row["gap"] for row in found["gaps"] if row["from"] <= x < row["to"]) for x in (1, 1000, 60000)
    ] == gaps


def test_sums():
    stalled = formats("sum bf16 0 0.01 1000")
    assert stalled["nearest"] == 4 and 0 < stalled["stalls_after"] < 1000
    assert stalled["kahan"] == pytest.approx(10, abs=0.07) and stalled["stochastic"] == pytest.approx(
        10, abs=1.5
    )
    assert formats("sum fp16 0 0.01 10000")["nearest"] == 32
    assert [formats("sum fp16 1 1e-4 10000")[key] for key in ("nearest", "stalls_after")] == [1, 0]
    wide = formats("sum fp32 1 1e-4 10000")
    assert wide["nearest"] == pytest.approx(2.0002, abs=5e-5) and wide["stalls_after"] is None


@pytest.mark.parametrize(
    ("name", "value", "gap"), [("bf16", 1.001, 2**-7), ("e4m3", -0.0025, 2**-9), ("e2m1", 4.5, 2)]
)
def test_stochastic_rounding_is_unbiased(name, value, gap):
    values = [row["value"] for row in formats(f"round {name} --stochastic", input=f"{value} " * 40000)]
    assert max(values) - min(values) == gap
    assert statistics.mean(values) == pytest.approx(value, abs=5 * gap / 2 / 200)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("round fp12 1", "unknown format"),
        ("round e9m2 1", "2 to 8 exponent bits"),
        ("round fp16 one", "value 1, 'one', is not a number"),
        ("round fp16 1,5", "not a number"),
        ("table e4m03", "unknown format"),
        ("round fp16 1 --sat", "unknown flag --sat"),
        ("decode e2m1 0x10", "up to 4 bits"),
        ("decode fp16", "takes FORMAT 0xBITS"),
        ("sum fp16 0 1 1e12", "COUNT must be"),
        ("table --saturate", "belong to"),
        ("list", "unknown action"),
    ],
)
def test_mistakes(line, cause):
    refusal = execute(["formats", *line.split()], None, 2)
    assert cause in refusal.stderr and not refusal.stdout


def test_the_plot_of_gaps(tmp_path):
    command = [
        sys.executable,
        ROOT / "scripts/plot_formats.py",
        "--program",
        PROGRAM,
        "--out",
        tmp_path / "gaps.svg",
    ]
    subprocess.run([*command, "fp16", "e2m1"], check=True)
    assert "e2m1" in (tmp_path / "gaps.svg").read_text()
    assert "unknown format" in subprocess.run([*command, "fp12"], capture_output=True, text=True).stderr
