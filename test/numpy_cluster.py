"""A plain model of a cluster's ranks. Every rank has its own buffer, and every message is really sent."""

import numpy as np

# Each format's mantissa bits, the exponent of its smallest normal value, and its largest value.
FORMATS = {
    "fp32": (23, -126, float(np.finfo(np.float32).max)),
    "bf16": (7, -126, (2 - 2**-7) * 2.0**127),
    "fp16": (10, -14, 65504.0),
    "e4m3": (3, -6, 448.0),
    "e5m2": (2, -14, 57344.0),
}
BLOCK = 128


def rounded(x, name):
    mantissa, lowest, largest = FORMATS[name]
    x = np.asarray(x, np.float64)
    ulp = 2.0 ** (np.maximum(np.frexp(x)[1] - 1, lowest) - mantissa)
    result = np.rint(x / ulp) * ulp
    assert np.all(np.abs(result) <= largest)
    return result.astype(np.float32)


def sent(x, name):
    """What arrives of [rows, cols] values. fp8 has a power-of-two scale for each 128 values of a row."""
    if name not in ("e4m3", "e5m2"):
        return rounded(x, name)
    blocks = []
    for block in np.split(x.astype(np.float64), range(BLOCK, x.shape[1], BLOCK), axis=1):
        amax = np.abs(block).max(axis=1, keepdims=True)
        scale = 2.0 ** np.ceil(np.log2(np.where(amax > 0, amax, 1) / FORMATS[name][2]))
        blocks.append(rounded(block / scale, name) * scale)
    return np.hstack(blocks).astype(np.float32)


def direct(parts, name, *, returns=True):
    total = np.zeros_like(parts[0])
    for part in parts:
        total += sent(part, name)
    return sent(total, name) if returns else total


def ring(parts, name):
    """In each round, every rank passes one chunk to the next, which adds it to its own."""
    ranks, rows = len(parts), len(parts[0])
    chunks = [slice(rows * c // ranks, rows * (c + 1) // ranks) for c in range(ranks)]
    buffers = [sent(part, name) for part in parts]
    for hop in range(ranks - 1):
        for rank in range(ranks):
            chunk, receiver = chunks[(rank - hop) % ranks], buffers[(rank + 1) % ranks]
            receiver[chunk] = sent(receiver[chunk] + buffers[rank][chunk], name)
    return np.vstack([buffers[c - 1][chunk] for c, chunk in enumerate(chunks)])


ALL_REDUCES = {"direct": direct, "ring": ring}


def product(a, b):
    """[M, K] x [K, N], summed in order in fp32. Operands of up to 12 bits make each term exact."""
    total = np.zeros((len(a), b.shape[1]), np.float32)
    for k in range(len(b)):
        total += np.outer(a[:, k], b[k])
    return total


def share(size, rank, ranks, groups=1):
    """The indices that a tensor-parallel rank holds."""
    group = size // groups
    return [
        g * group + i
        for g in range(groups)
        for i in range(group * rank // ranks, group * (rank + 1) // ranks)
    ]
