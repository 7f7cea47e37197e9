#!/usr/bin/env python3
"""Downloads models from Hugging Face's hub, each into a folder that --init and --model take."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from environment import require

require("models", "huggingface_hub")

from huggingface_hub import snapshot_download

WEIGHTS = ["model.safetensors", "model-*.safetensors", "model.safetensors-*.safetensors"]
# These are the configs, the index of sharded weights, and every kind of tokenizer's files.
OTHERS = ["*.json", "merges.txt", "vocab.txt", "*.model", "*.jinja"]
SUBFOLDERS = "*/*"  # They hold the same model in other formats.


def download(model: str, folder: Path) -> None:
    print(f"Downloading {model} to {folder}", file=sys.stderr)
    try:
        snapshot_download(
            model, local_dir=folder, allow_patterns=WEIGHTS + OTHERS, ignore_patterns=SUBFOLDERS
        )
    except Exception as error:  # The client's errors have no common class.
        sys.exit(f"Could not download {model}: {(str(error).strip() or repr(error)).splitlines()[0]}")
    if not any(folder.glob("model*.safetensors")):
        sys.exit(f"{model} has no model.safetensors; load it in transformers, and call save_pretrained")


def main(defaults: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models",
        nargs="*" if defaults else "+",
        default=defaults,
        metavar="OWNER/NAME",
        help=" and ".join(defaults or ["such as HuggingFaceTB/SmolLM2-135M"]),
    )
    parser.add_argument(
        "--into", type=Path, default=Path("data"), metavar="DIR", help="gets a folder NAME for each"
    )
    args = parser.parse_args()
    for model in args.models:
        download(model, args.into / model.split("/")[-1])


if __name__ == "__main__":
    main()
