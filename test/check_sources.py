"""Checks what clang-tidy cannot: the order of includes between folders, and errors hidden in `||` chains."""

import re
import sys
from pathlib import Path

# A folder of src/ may include itself and the folders before it.
ORDER = [
    *("base", "ranks", "architecture", "recipe", "model", "data", "storage", "infer", "train"),
    *("diagnose", "report", "run", "audit", "inspect", "quantize", "settings", "setup", "commands"),
]
# The host code reaches a back end only through backend.h.
BACK_END_INTERNALS = ("kernels/cpu/", "kernels/cuda/")
HIDDEN_ERROR = re.compile(r"(\|\||&&)\s*(BAD_INPUT|FAIL|REFUSE|DAMAGED|write_failed|ranks_abort)\(")


def include_faults(path, text):
    for included in re.findall(r'^#include "(.+)"', text, re.MULTILINE):
        if path.parts[0] == "kernels" and included.startswith("src/"):
            yield f"the kernels must not know the host code, but this includes {included}"
        elif path.parts[0] == "src" and included.startswith(BACK_END_INTERNALS):
            yield f"{included} is a back end's own; use kernels/backend.h"
        elif path.parts[0] == "src" and included.startswith("src/"):
            earlier = ORDER[: ORDER.index(path.parts[1]) + 1]
            if included.split("/")[1] not in earlier:
                yield f"{included} comes later in the order of folders"


def faults(root):
    for file in sorted([*root.glob("src/**/*.[ch]"), *root.glob("kernels/**/*.[ch]*")]):
        path, text = file.relative_to(root), file.read_text()
        if path.parts[0] == "src" and path.parts[1] not in ORDER:
            yield f"{path}: its folder has no place in the order of {Path(__file__).name}"
            continue
        yield from (f"{path}: {fault}" for fault in include_faults(path, text))
        for match in HIDDEN_ERROR.finditer(text):
            yield f"{path}:{text.count(chr(10), 0, match.start()) + 1}: report the error with an `if`"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).resolve().parents[1])) or None)
