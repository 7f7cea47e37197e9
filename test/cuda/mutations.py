"""Breaks the CUDA back end on purpose, one fault at a time in a copy, and expects a test to fail."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# A fence after a shuffle or an ldmatrix is for the compiler's sake. The simulator cannot tell it is missing.
WAITS = re.compile(r"(__syncthreads|__syncwarp|wait_for_copies)\(\);(?! // only a fence)")
# The test that covers each file with a wait in it.
TESTS = {
    "attention_flash.cu": "attention",
    "attention_general.cu": "attention",
    "flash_tiles.cuh": "attention",
    "cached_attention.cu": "cached_attention",
    "packed.cu": "packed",
    "narrow_adamw.cu": "narrow_adamw",
    "columns.cuh": "layers",
    "grid.cuh": "optimizer",
    "matmul_stage.cu": "matmul",
    "optimizer.cu": "optimizer",
    "quantize.cu": "matmul",
    "quantize_operand.cu": "operands",
}
EDITS = [
    ("blas.c", "{g->b.stride, g->a.stride,", "{g->b.stride, g->K,", "matmul"),
    ("blas.c", "g->out_stride, g->out_stride}", "g->N, g->N}", "matmul"),
    ("matmul.c", "t->transposed, padded_depth(t->rows)", "t->transposed, t->rows", "matmul"),
    ("matmul.c", "&t->scale->dequantize", "&t->scale->scale", "matmul"),
    ("blas.c", "A_SCALE_POINTER, Pointer, g->b.scale", "A_SCALE_POINTER, Pointer, g->a.scale", "matmul"),
    ("quantize.cu", "state->dequantize = 1 / scale", "state->dequantize = scale", "matmul"),
    ("blas.c", "return CUBLAS_COMPUTE_32F_PEDANTIC", "return CUBLAS_COMPUTE_32F", "matmul"),
    ("blas.c", "id != 66 ||", "id != 67 ||", "matmul"),
    ("memory.c", "if (!wait_for(gpu, sent)) return;", "", "transfers"),
]


def faults(folder):
    for name, old, new, test in EDITS:
        start = (folder / name).read_text().index(old)
        yield folder / name, start, start + len(old), new, test
    for path in sorted(folder.iterdir()):
        for wait in WAITS.finditer(path.read_text()):
            yield path, wait.start(), wait.end(), ";", TESTS[path.name]


def passes(copy, test):
    program = f"build/release/simulated/test_{test}"
    subprocess.run(["make", "CUDA=0", "CFLAGS=-O1", program], cwd=copy, check=True, capture_output=True)
    return subprocess.run([copy / program], capture_output=True).returncode == 0


def main():
    survivors = 0
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "copy")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "out", "data"))
        assert all(passes(copy, test) for test in {*TESTS.values(), "transfers"})
        for path, start, end, new, test in faults(copy / "kernels/cuda"):
            source = path.read_text()
            path.write_text(source[:start] + new + source[end:])
            survived = passes(copy, test)
            path.write_text(source)
            survivors += survived
            line = source.count("\n", 0, start) + 1
            print(
                f"{'MISSED' if survived else 'caught'}  {path.name}:{line}  {source[start:end]}", flush=True
            )
    sys.exit(survivors > 0)


if __name__ == "__main__":
    main()
