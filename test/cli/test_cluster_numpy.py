"""A simulated cluster's roundings against a plain NumPy model of the ranks, bit for bit."""

import io
import json
import struct
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file

from numpy_cluster import ALL_REDUCES, BLOCK, direct, product, rounded, sent, share
from program import PROGRAM

SPY = PROGRAM.parent / "test/cluster_spy"
TINY = "--layers 1 --width 12 --heads 2 --context 9"
SCHEMES = [
    *(("ring", name) for name in ("fp32", "bf16", "fp16", "e4m3", "e5m2")),
    *(("direct", name) for name in ("bf16", "e4m3")),
]


def assert_same_bits(ours, wanted):
    """The sign of a zero is left out, since Adam's moment loses it."""
    assert np.count_nonzero(wanted) > wanted.size / 2
    np.testing.assert_array_equal(ours, wanted, strict=True)


def gradients_in(checkpoint):
    """With --adam-beta1 0, the first moment is the last gradient. Returns it in rows of a block each."""
    raw, saved = checkpoint.read_bytes(), load_file(checkpoint)
    header = json.loads(raw[8 : 8 + struct.unpack("<Q", raw[:8])[0]])
    names = sorted(
        (k for k in saved if k.startswith("state.adam_m.")), key=lambda k: header[k]["data_offsets"]
    )
    flat = np.concatenate([saved[name].ravel() for name in names])
    return np.pad(flat, (0, -len(flat) % BLOCK)).reshape(-1, BLOCK)


def gradients_of_ranks(train, text, ranks, flags):
    """Each rank is a run of its own, on a text that starts at its two sequences."""
    whole, own = text.read_text(encoding="utf-8"), text.with_name("own.txt")
    for rank in range(ranks):
        own.write_text(whole[rank * 2 * 9 :], encoding="utf-8")
        run = train(f"{flags} --batch 2 --loss-shrink {1 / ranks} --data", own, model=TINY)
        yield gradients_in(run.checkpoints[-1])


# The model has 21 rows of gradients, so with 32 ranks some chunks are empty.
@pytest.mark.parametrize(
    ("ranks", "flags"), [(4, "--recipe fp32"), (32, "--recipe bf16 --arch llama --grad-accum 2")]
)
def test_data_parallel_gradients(train, text, ranks, flags):
    flags += " --steps 1 --adam-beta1 0 --eval-every 0 --data-order sequential"
    parts = list(gradients_of_ranks(train, text, ranks, flags))

    def simulated(more):
        layout = f"--batch {2 * ranks} --data-parallel {ranks}"
        return gradients_in(train(f"{flags} {layout} {more}", model=TINY).checkpoints[-1])

    for kind, name in SCHEMES:
        assert_same_bits(
            simulated(f"--all-reduce {kind} --reduce-format {name}"), ALL_REDUCES[kind](parts, name)
        )
    assert_same_bits(simulated("--reduce-format e5m2 --zero-stage 1"), direct(parts, "e5m2", returns=False))


def spied(flags):
    """Returns test/cluster_spy.c's tensors, by the norm's number and then by name and reader."""
    done = subprocess.run([SPY, "--device", "cpu", *flags.split()], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
    stream, norms = io.BytesIO(done.stdout), {}
    while line := stream.readline().decode():
        label, rows, cols = line.split()
        norm, name, reader = label.split(".")
        values = np.frombuffer(stream.read(4 * int(rows) * int(cols)), np.float32).reshape(int(rows), -1)
        norms.setdefault(int(norm), {})[name, int(reader)] = values
    return norms


def partial_product(seen, a, b, b_is_transposed, rank, ranks, groups=1):
    left, right = seen[a], seen[b].T if b_is_transposed else seen[b]
    own = share(len(right), rank, ranks, groups)
    units = (seen.get((f"{name}_unit", reader), np.float32(1)) for name, reader in (a, b))
    return product(left[:, own], right[own]) * next(units) * next(units)


@pytest.mark.parametrize(("kind", "name"), SCHEMES)
@pytest.mark.parametrize(
    ("arch", "recipe"), [("gpt2", "bf16"), ("llama", "bf16"), ("gpt2", "mxfp8"), ("qwen2", "fp8")]
)
def test_tensor_and_pipeline_messages(arch, recipe, kind, name):
    ranks, layers, gpt2 = 3, 4, arch == "gpt2"
    stage_format = "e5m2" if name == "fp32" else name
    shape = f"--arch {arch} --layers {layers} --width 132 --heads 6 --context 5 --batch 2"
    norms = spied(
        f"{shape} {'' if gpt2 else '--kv-heads 3 --mlp-width 45'} --recipe {recipe} --all-reduce {kind} "
        f"--tensor-parallel {ranks} --tensor-format {name} "
        f"--pipeline-parallel 2 --pipeline-format {stage_format}"
    )
    assert len(norms) == 2 * layers + 1
    all_reduce = ALL_REDUCES[kind]
    for n, seen in norms.items():
        is_head, begins_stage = n == 2 * layers, n == layers
        readers = [reader for label, reader in seen if label == "weight"]
        groups = 3 if gpt2 and n % 2 == 0 and not is_head else 1
        parts = [
            sum(
                partial_product(
                    seen, ("grad_output", i), ("weight", i), gpt2 and not is_head, r, ranks, groups
                )
                for i in readers
            )
            for r in range(ranks)
        ]
        assert_same_bits(seen["dout", 0], rounded(all_reduce(parts, name), "bf16"))
        if n == 0:
            continue

        operands = ("branch_input", 0), ("branch_weight", 0)
        parts = [partial_product(seen, *operands, not gpt2, r, ranks) for r in range(ranks)]
        output = rounded(all_reduce(parts, name) + seen.get(("branch_bias", 0), np.float32(0)), "bf16")
        crossing = stage_format if begins_stage else "fp32"
        assert_same_bits(seen["stream", 0], sent(norms[n - 1]["stream", 0] + output, crossing))
        assert_same_bits(norms[n - 1]["dresidual_before", 0], sent(seen["dresidual_after", 0], crossing))
