"""Writes safetensors files by hand, with any names and types, and reads what `inspect` says of them."""

import json
import struct

import numpy as np

from program import answer

DTYPES = {"float64": "F64", "float32": "F32", "float16": "F16", "int64": "I64", "bool": "BOOL"}


def bf16(values):
    """Truncates the values, and returns them as a dtype, a shape and bytes."""
    codes = (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return "BF16", codes.shape, codes.tobytes()


def write_tensors(path, tensors, metadata=None):
    """A tensor is an array, or else a dtype, a shape and bytes."""
    header, data = {"__metadata__": metadata} if metadata else {}, b""
    for name, t in tensors.items():
        dtype, shape, content = t if isinstance(t, tuple) else (DTYPES[t.dtype.name], t.shape, t.tobytes())
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(content)]}
        data += content
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def rows_of(report):
    return {row["tensor"]: row for row in report["tensors"]}


def findings_of(path, *flags):
    return answer("inspect", path, "--formats", "fp16", *flags)["findings"]


def gist(findings):
    return [(finding["level"], finding["kind"], finding["tensor"]) for finding in findings]
