"""Writes token files in llm.c's format, into a folder that appears whole or not at all."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from . import BadInputError

HEADER_WORDS = 256
MAGIC_AND_VERSION = {"<u2": (20240520, 1), "<u4": (20240801, 7)}  # GPT-2's and Llama 3's
TOKENIZER_FOLDER = "tokenizer"
OURS = re.compile(rf"(train|val)_\d+\.bin|{TOKENIZER_FOLDER}")


class Shards:
    """These are the files NAME_000000.bin and on. It holds back at most BUFFER ids."""

    BUFFER = 1 << 18

    def __init__(self, folder: Path, name: str, vocab: int, shard_tokens: int) -> None:
        self.folder, self.name, self.shard_tokens = folder, name, shard_tokens
        self.dtype = "<u2" if vocab <= 1 << 16 else "<u4"
        self.held: list[int] = []
        self.written = 0

    @property
    def count(self) -> int:
        return self.written + len(self.held)

    def add(self, ids: list[int]) -> None:
        self.held += ids
        if len(self.held) >= self.BUFFER:
            self.flush()

    def flush(self) -> None:
        ids, self.held = np.array(self.held, self.dtype), []
        while len(ids):
            number, filled = divmod(self.written, self.shard_tokens)
            part, ids = np.split(ids, [self.shard_tokens - filled])
            header = np.zeros(HEADER_WORDS, "<u4")
            header[:3] = *MAGIC_AND_VERSION[self.dtype], filled + len(part)
            with (self.folder / f"{self.name}_{number:06}.bin").open("r+b" if filled else "wb") as file:
                file.write(header.tobytes())
                file.seek(0, os.SEEK_END)
                file.write(part.tobytes())
            self.written += len(part)

    def pattern(self, folder: Path) -> str:
        """Returns what --data takes once the files are in that folder."""
        if self.written <= self.shard_tokens:
            return str(folder / f"{self.name}_000000.bin")
        return re.sub(r"[*?[\\,]", r"\\\g<0>", str(folder)) + f"/{self.name}_*.bin"


def check_replaceable(out: Path, overwrite: bool) -> None:
    if out.exists() and not (out.is_dir() and all(OURS.fullmatch(path.name) for path in out.iterdir())):
        raise BadInputError(f"{out} holds something other than shards; choose another --out")
    if out.exists() and any(out.iterdir()) and not overwrite:
        raise BadInputError(f"{out} already holds shards; choose another --out, or pass --overwrite")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def whole_folder(out: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a hidden folder, which becomes `out` if all goes well. A killed writer's is used again."""
    check_replaceable(out, overwrite)
    target = out.resolve()
    work = target.with_name(f".{target.name}.preparing")
    work.mkdir(parents=True, exist_ok=True)
    with (work / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInputError(f"another command is writing {out}") from None
        new, old = work / "new", work / "old"
        try:
            for leftover in (new, old):
                shutil.rmtree(leftover, ignore_errors=True)
            new.mkdir()
            yield new
            for path in [*new.rglob("*"), new]:
                sync(path)
            check_replaceable(out, overwrite)
            if target.exists():
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
            shutil.rmtree(work, ignore_errors=True)
