#!/usr/bin/env python3
"""Turns text, JSONL, parquet, folders of them or a Hugging Face dataset into token files for train_gpt."""

from __future__ import annotations

import argparse
import os
import shlex
import signal
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from environment import require

require("prepare", "datasets", "tokenizers", "transformers", "zstandard")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It would warn that PyTorch is missing.
os.environ.setdefault("DATASETS_VERBOSITY", "critical")  # It would log each error that it also raises.

from tqdm import tqdm

from preparation import BadInputError
from preparation.documents import Piece, Reader, find_sources
from preparation.encoders import Encoder, find_encoder
from preparation.shards import TOKENIZER_FOLDER, Shards, whole_folder

BATCH_CHARACTERS, BATCH_PIECES = 1 << 20, 4096
LONGEST_DEFAULT_CONTEXT = 1024


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a file, perhaps compressed, a folder, or OWNER/NAME")
    add("--tokenizer", required=True, metavar="MODEL", help="a model's or run's folder, OWNER/NAME, or bytes")
    add("--out", type=Path, metavar="DIR", help="the folder to write (out/shards/ and the input's name)")
    add("--overwrite", action="store_true", help="replace the shards in --out")
    add("--field", metavar="NAME", help="the column to take (text, or else the only string)")
    add("--val-fraction", type=float, default=0.01, metavar="X", help="the documents to hold out (0.01)")
    add("--shard-tokens", type=int, default=10**8, metavar="N", help="the tokens in a file (100,000,000)")
    add("--end-token", metavar="TEXT", help="the token after each document (the tokenizer's eos_token)")
    add("--subset", metavar="NAME", help="the configuration of a dataset on the hub")
    add("--split", default="train", metavar="NAME", help="the split of a dataset on the hub (train)")
    args = parser.parse_args()
    if not 0 <= args.val_fraction <= 0.5:
        parser.error("--val-fraction must be from 0 to 0.5")
    if not 0 < args.shard_tokens < 2**31:
        parser.error("--shard-tokens must be from 1 to 2,147,483,647")
    args.out = args.out or Path("out/shards", Path(args.inputs[0]).resolve().name.lstrip(".").split(".")[0])
    return args


def batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= BATCH_CHARACTERS or len(batch) == BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    yield batch


def encoded(pieces: Iterable[Piece], encoder: Encoder) -> Iterator[tuple[Piece, list[int]]]:
    # A start token that is also the end token would come twice between two documents.
    start = [] if encoder.start == [encoder.end] else encoder.start
    end = [] if encoder.end is None else [encoder.end]
    for batch in batches(pieces):
        for piece, ids in zip(batch, encoder.encode([piece.text for piece in batch])):
            yield piece, (start if piece.starts else []) + ids + (end if piece.ends else [])


def fill(train: Shards, val: Shards, pieces: Iterable[Piece], encoder: Encoder, fraction: float) -> int:
    """Holds out evenly spaced pieces, since a stream's end is not known. Returns the count of documents."""
    documents = 0
    with tqdm(unit=" tokens", unit_scale=True, delay=1, mininterval=0.2 if os.isatty(2) else 30) as progress:
        for number, (piece, ids) in enumerate(encoded(pieces, encoder)):
            is_held_out = int((number + 1) * fraction) > int(number * fraction)
            (val if is_held_out else train).add(ids)
            documents += piece.ends
            progress.update(len(ids))
    if val.count <= LONGEST_DEFAULT_CONTEXT:  # train_gpt would refuse so few, and can hold out a tail itself.
        train.add(val.held)
        val.held = []
    train.flush()
    val.flush()
    return documents


def print_flags(train: Shards, val: Shards, tokenizer: str, out: Path, is_saved: bool) -> None:
    flags = ["--data-format", "llmc", "--data", train.pattern(out)]
    flags += ["--val-data", val.pattern(out)] if val.count else []
    if tokenizer == "bytes":
        flags += ["--tokenizer", "bytes"]
        advice = ""
    elif is_saved:
        saved = shlex.quote(str(out / TOKENIZER_FOLDER))
        advice = f", and --init with the model's folder, or --tokenizer-from {saved} for a new model"
    else:
        advice = f", and --init {shlex.quote(tokenizer)} to fine-tune, or --tokenizer-from for a new model"
    print(f"Give train_gpt these flags{advice}:", file=sys.stderr)
    print(shlex.join(flags))


def prepare(args: argparse.Namespace) -> None:
    sources = [source for name in args.inputs for source in find_sources(name)]
    reader = Reader(args.field, args.subset, args.split)
    pieces = (piece for source in sources for piece in reader.pieces(source))
    encoder = find_encoder(args.tokenizer, args.end_token)
    with whole_folder(args.out, args.overwrite) as folder:
        train, val = (Shards(folder, name, encoder.size, args.shard_tokens) for name in ("train", "val"))
        documents = fill(train, val, pieces, encoder, args.val_fraction)
        if not documents:
            raise BadInputError(f"there is no text in {', '.join(args.inputs)}")
        if encoder.save:
            encoder.save(folder / TOKENIZER_FOLDER)
    counts = f"documents {documents:,}, training tokens {train.count:,}, validation tokens {val.count:,}"
    print(f"{args.out}: {counts}", file=sys.stderr)
    print_flags(train, val, args.tokenizer, args.out, is_saved=encoder.save is not None)


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        prepare(parse_arguments())
    except (BadInputError, OSError) as error:
        print(f"prepare.py: {error}", file=sys.stderr)
        return 2 if isinstance(error, BadInputError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
