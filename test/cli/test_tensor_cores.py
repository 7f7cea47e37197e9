"""--tensor-cores, --fast-accum and `train_gpt matmul`. test/kernels checks the sums' bits."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load, load_file, save_file

from program import ALL_RECIPES, answer, execute, refusal, resume

CHIPS = ["none", "v100", "a100", "ada", "h100", "b200"]
LONG = "--layers 1 --width 160 --heads 2 --context 20 --batch 8"  # Every sum is longer than a chain of 128.


@pytest.fixture
def operands(tmp_path):
    def write(**matrices):
        save_file({k: np.asarray(v, np.float32) for k, v in matrices.items()}, tmp_path / "ab.safetensors")
        return tmp_path / "ab.safetensors"

    return write


def test_the_product_starts_from_c_and_rounds_its_operands(operands, tmp_path):
    """In E4M3, 1.1 is 1.125. Hopper then cuts that term to a multiple of 2^(13 - 13)."""
    file = operands(a=[[1.1, 2], [0, 1]], b=[[1, 3]], c=[[8192], [0.5]])
    for chip, want, error in [("none", 8199.125, 0), ("h100", 8199, 0.125), ("b200", 8199.125, 0)]:
        out = tmp_path / chip / "d.safetensors"
        (row,) = answer("matmul", file, "--format", "e4m3", "--tensor-cores", chip, "--out", out)["chips"]
        assert load_file(out)["d"].tolist() == [[want], [3.5]]
        assert (row["tensor_cores"], row["max_error"]) == (chip, error)
        assert row["bias"] == pytest.approx(-error / want, rel=1e-4)


def test_each_chip_has_a_row_and_fast_accumulation_costs_hopper_7_percent(operands):
    a, b = np.random.default_rng(0).random((2, 16, 4096))
    file = operands(a=a, b=b)
    promoted, fast = (
        {row["tensor_cores"]: row for row in answer("matmul", file, "--format", "e4m3", *flag)["chips"]}
        for flag in ([], ["--fast-accum"])
    )
    assert list(promoted) == CHIPS
    assert promoted["h100"]["relative_error"] == pytest.approx(4.8e-4, rel=0.1)
    assert fast["h100"]["bias"] == pytest.approx(-0.07, rel=0.1)
    assert fast["b200"]["relative_error"] == promoted["b200"]["relative_error"] < 1e-5
    assert "which the chip lacks, as fp16" in fast["a100"]["sums"]
    table = execute(["matmul", file, "--format", "e4m3"], None).stdout
    assert [line.split()[0] for line in table.splitlines()[1:]] == CHIPS


@pytest.mark.parametrize(
    ("shapes", "flags", "cause"),
    [
        ({"a": (2, 3)}, "--format bf16", "tensor b"),
        ({"a": (2, 3), "b": (3, 2)}, "--format bf16", "their K are 3 and 2"),
        ({"a": (3,), "b": (2, 3)}, "--format bf16", "a must be a matrix"),
        ({"a": (2, 0), "b": (2, 0)}, "--format bf16", "not empty"),
        ({"a": (2, 3), "b": (4, 3), "c": (4, 2)}, "--format bf16", "c must be [2, 4]"),
        ({"a": (2, 3), "b": (4, 3)}, "--recipe qat_int4", "quantizes its weights"),
        ({"a": (2, 3), "b": (4, 3)}, "", "one of --format and --recipe"),
        ({"a": (2, 3), "b": (4, 3)}, "--format bf16 --out d", "name it with --tensor-cores"),
        ({"a": (2, 3), "b": (4, 3)}, "--format bf16 --tensor-cores h100 --overwrite --out FILE", "operands"),
    ],
)
def test_bad_operands_are_refused(operands, shapes, flags, cause):
    file = operands(**{name: np.ones(shape) for name, shape in shapes.items()})
    before = file.read_bytes()
    assert cause in refusal("matmul", file, *(file if word == "FILE" else word for word in flags.split()))
    assert file.read_bytes() == before


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_every_recipe_follows_plain_sums_and_resumes_with_any_threads(train, recipe):
    chip, arch = ("b200", "llama") if ALL_RECIPES.index(recipe) % 2 else ("h100", "gpt2")
    flags = f"--recipe {recipe} --arch {arch} --adam-eps 1e-3 --eval-every 0 --threads 1"
    whole = train(f"{flags} --tensor-cores {chip} --steps 4")
    assert whole.column("loss") == pytest.approx(train(f"{flags} --steps 4").column("loss"), abs=0.02)
    half = train(f"{flags} --tensor-cores {chip} --steps 2")
    assert resume(half, "--steps 4 --threads 3").outcome == whole.outcome


@pytest.mark.parametrize(
    ("recipe", "alike"),
    [
        ("fp32", [CHIPS]),
        ("fp16", [["none"], ["v100"], ["a100", "ada"], ["h100", "b200"]]),
        ("bf16", [["none", "v100"], ["a100", "ada"], ["h100", "b200"]]),
        ("fp8", [[chip] for chip in CHIPS]),
    ],
)
def test_chips_differ_where_their_rules_do(train, recipe, alike):
    by_weights = {}
    for chip in CHIPS:
        run = train(f"--recipe {recipe} --tensor-cores {chip} --steps 2 --eval-every 0", model=LONG)
        by_weights.setdefault(run.weights, []).append(chip)
    assert list(by_weights.values()) == alike


def test_fast_accumulation_is_a_choice_for_each_product(train, tmp_path):
    def first_step(choice, flags="--tensor-cores h100"):
        (tmp_path / "fast.json").write_text(json.dumps({"base": "fp8", "fast_accum": choice}))
        run = train(f"--recipe fast.json --steps 1 --adam-eps 1 --eval-every 0 {flags}", model=LONG)
        weights = load(run.weights)
        return run.log[0]["loss"], *(weights[k].tobytes() for k in ("wte.weight", "h.0.mlp.c_proj.weight"))

    def changed(product):
        return [ours != plain for ours, plain in zip(first_step([product]), first_step([]))]

    assert changed("forward") == [True, True, True]
    assert changed("grad_input") == [False, True, False]
    assert changed("grad_weight") == [False, False, True]
    assert first_step([], "--tensor-cores h100 --fast-accum") == first_step(True) != first_step(False)


def test_a_run_says_what_the_chip_lacks_and_which_sums_keep_their_rule(train, tmp_path):
    def sums(flags):
        return re.findall(r"^sums +(.*)", train(f"--steps 1 {flags}").stderr, re.MULTILINE)

    assert sums("--recipe bf16") == []
    assert sums("--recipe bf16 --tensor-cores v100") == ["v100: bf16, which the chip lacks, in fp32"]
    assert sums("--recipe fp8 --tensor-cores a100") == [
        "a100: e4m3, which the chip lacks, as fp16 in blocks of 8 with 24 bits; for forward",
        "a100: e5m2 by e4m3, which the chip lacks, as fp16 in blocks of 8 with 24 bits; for grad_input and "
        "grad_weight",
        "a100: bf16 in blocks of 8 with 24 bits; in the head",
    ]
    rule = {"sites": "*.accumulator", "format": "fp16"}
    (tmp_path / "narrow.json").write_text(json.dumps({"base": "fp16", "rules": [rule]}))
    assert "fp16 accumulator, which keeps its own rule" in sums("--recipe narrow.json --tensor-cores h100")[0]
    assert train("--recipe narrow.json --tensor-cores h100").weights == train("--recipe narrow.json").weights


def test_the_other_commands_take_a_chip(small_models):
    model = ["--model", small_models[0]]
    for command, figure in [
        (["eval", "--data", small_models[0].parent / "text.txt"], lambda report: report["loss"]),
        (["audit", "--batches", 1, "--no-rank-sites"], lambda report: report["recipes"][0]["relative_error"]),
    ]:
        plain, hopper = (
            figure(answer(*command, *model, "--recipe", "fp8", "--tensor-cores", chip))
            for chip in ("none", "h100")
        )
        assert hopper != plain
        assert hopper == pytest.approx(plain, rel=0.2)
    sampled = execute(["sample", *model, "--recipe", "fp8", "--tensor-cores", "h100", "--tokens", 3], None)
    assert "h100: e4m3 in blocks of 32 with 13 bits" in sampled.stderr


@pytest.mark.parametrize(("recipe", "chip"), [("mxfp8", "b200"), ("nvfp4", "b200"), ("fp8_rowwise", "h100")])
def test_tensor_parallel_slices_take_their_scales_along(train, recipe, chip):
    """A scale of another block would be off by a power of two, and show in the gradient's norm."""
    flags = f"--recipe {recipe} --tensor-cores {chip} --steps 1 --eval-every 0 --layers 1 --heads 2 --width"
    for width in (64, 40):  # The slices of 20 end inside a block.
        whole, split = train(flags, width), train(flags, width, "--tensor-parallel", 2)
        assert split.log[0]["loss"] == pytest.approx(whole.log[0]["loss"], rel=1e-3)
        assert split.log[0]["grad_norm"] == pytest.approx(whole.log[0]["grad_norm"], rel=1e-2)


@pytest.mark.parametrize(
    ("matrices", "warning"),
    [
        ({"a": [[1e-9]], "b": [[1]]}, "0 values overflow, and 1 become zero"),
        ({"a": [[1]], "b": [[1e9]]}, "b does not fit e4m3's range: 1 values overflow"),
        ({"a": [[np.nan]], "b": [[1]]}, "1 values of a are infinite or NaN"),
        ({"a": [[1]], "b": [[1]], "C": [[1]]}, "the file also has C"),
    ],
)
def test_matmul_says_what_it_loses_or_leaves_out(operands, matrices, warning):
    assert warning in execute(["matmul", operands(**matrices), "--format", "e4m3"], None).stderr


def test_matmul_keeps_a_recipe_s_accumulator(operands, tmp_path):
    recipe, file = tmp_path / "narrow.json", operands(a=[[256, 1]], b=[[1, 1]])
    recipe.write_text(json.dumps({"rules": [{"sites": "*.accumulator", "format": "bf16"}]}))
    assert {row["max_error"] for row in answer("matmul", file, "--recipe", recipe)["chips"]} == {1}
    recipe.write_text(json.dumps({"rules": [{"sites": "*.up_proj.*", "format": "bf16"}]}))
    assert '"*.up_proj.*" matches no site' in execute(["matmul", file, "--recipe", recipe], None).stderr


@pytest.mark.release_only
def test_an_audit_blames_a_long_fast_sum(small_models):
    flags = "--recipe fp8_current --batch 4096 --batches 1 --tensor-cores ada --fast-accum"
    (report,) = answer("audit", "--model", small_models[0], *flags.split())["recipes"]
    assert (report["sites"][0]["tensor"], report["sites"][0]["format"]) == ("*.accumulator", "ada")


def test_matmul_reads_numpy_s_doubles_and_refuses_integers(tmp_path):
    file, out = tmp_path / "ab.safetensors", tmp_path / "d.safetensors"
    save_file({"a": np.array([[0.5, 2]]), "b": np.float16([[4, 1]])}, file)
    answer("matmul", file, "--format", "bf16", "--tensor-cores", "h100", "--out", out)
    assert load_file(out)["d"].tolist() == [[4]]
    save_file({"a": np.array([[1, 2]]), "b": np.float16([[4, 1]])}, file)
    assert "tensor a holds I64" in refusal("matmul", file, "--format", "bf16")
