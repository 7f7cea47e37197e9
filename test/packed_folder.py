"""Reads a quantized model as docs/settings-and-logs.md describes it, and rounds weights in plain NumPy."""

import json

import numpy as np

DTYPES = {"U32": "<u4", "BF16": "<u2", "F32": "<f4", "U8": "u1"}
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
E4M3 = [c / 512 if c < 8 else (8 + c % 8) * 2.0 ** (c // 8 - 10) for c in range(127)] + [np.nan]
VALUES = {
    "int4": np.arange(16.0),
    "int8": np.arange(256.0),
    "e2m1": np.array(E2M1 + [-v for v in E2M1]),
    "e4m3": np.array(E4M3 + [-v for v in E4M3]),
}
USUAL_ZERO = {"int4": 8, "int8": 128, "e2m1": 0, "e4m3": 0}


def read(folder):
    """Its tensors, with bf16 widened, and its packing."""
    data = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    packing, tensors = json.loads(header.pop("__metadata__")["ampc_quantization"]), {}
    for name, t in header.items():
        array = np.frombuffer(data[start:][slice(*t["data_offsets"])], DTYPES[t["dtype"]]).reshape(t["shape"])
        tensors[name] = (array.astype("<u4") << 16).view("<f4") if t["dtype"] == "BF16" else array
    return tensors, packing


def unpack(tensors, name, inputs, outputs, packing):
    values = VALUES[packing["format"]]
    bits, group = 4 if len(values) == 16 else 8, min(packing["group"] or inputs, inputs)
    per_word, groups = 32 // bits, -(-inputs // group)
    k, n = np.ogrid[:inputs, :outputs]
    row = n // 32 * groups + k // group
    words = tensors[f"{name}.codes"][row * -(-group // per_word) + k % group // per_word, n % 32]
    codes = words >> (k % group % per_word * bits) & (len(values) - 1)
    zero = tensors[f"{name}.zeros"][row, n % 32] if packing["zero_point"] else USUAL_ZERO[packing["format"]]
    return tensors[f"{name}.scales"][row, n % 32] * (values[codes] - zero) * tensors[f"{name}.input_scales"].T


def weights_of(folder, originals):
    tensors, packing = read(folder)

    def weight(name, shape):
        if name in tensors:
            return tensors[name]
        if name.startswith("h."):
            return unpack(tensors, name, *shape, packing["blocks"])
        return unpack(tensors, name, *shape[::-1], packing["embedding"]).T

    return {name: weight(name, original.shape) for name, original in originals.items()}


def to_bf16(x):
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * 256), exponent - 8)


def nearest(weights, kind, group, zero_point):
    """Of [inputs, outputs], by trying every level."""
    values, parts = VALUES[kind][np.isfinite(VALUES[kind])], []
    for w in np.split(weights.astype(float), range(group, len(weights), group) if group else 1):
        low, high, zero = w.min(0, initial=0), w.max(0, initial=0), USUAL_ZERO[kind]
        if zero_point:
            scale = to_bf16((high - low) / values.max())
            zero = np.minimum(np.rint(-low / scale), values.max())[:, None]
        elif kind == "int4":
            scale = to_bf16(np.where(high > -low, high, low) / -8)
        else:
            scale = to_bf16(np.maximum(high, -low) / (values.max() - zero))
        levels = scale[:, None] * (values - zero)
        parts.append(levels[range(len(levels)), abs(levels - w[..., None]).argmin(-1)])
    return np.concatenate(parts)
