#!/usr/bin/env python3
"""Downloads GPT-2 models from Hugging Face's hub, each into a folder that --init and --model take."""

import argparse
import sys
from pathlib import Path

try:
    from huggingface_hub import snapshot_download
except ImportError:
    sys.exit("this needs the hub's client: run `make models`, or `pip install huggingface_hub`")

MODELS = ["distilbert/distilgpt2", "openai-community/gpt2"]
FILES = [
    "config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="OWNER/NAME", help=" and ".join(MODELS))
    parser.add_argument(
        "--into", type=Path, default=Path("data"), metavar="DIR", help="gets a folder NAME for each"
    )
    args = parser.parse_args()
    for model in args.models:
        folder = args.into / model.split("/")[-1]
        print(f"Downloading {model} to {folder}", file=sys.stderr)
        try:
            snapshot_download(model, local_dir=folder, allow_patterns=FILES)
        except Exception as error:  # the client's errors have no common class
            sys.exit(f"Could not download {model}: {str(error).strip().splitlines()[0]}")


if __name__ == "__main__":
    main()
