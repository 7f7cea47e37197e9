"""Streams the documents of files, folders and the hub's datasets, in pieces of a bounded size."""

from __future__ import annotations

import bz2
import glob
import gzip
import json
import lzma
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Callable, NamedTuple

import datasets
import zstandard

from . import BadInputError, first_line

OPENERS: dict[str, Callable[..., IO[str]]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstandard.open,
}
LINES = {".jsonl", ".ndjson"}
TABLES = {".json", ".parquet", ".arrow"}
TEXTS = {".txt", ".md"}
NEITHER = {".csv", ".tsv", ".zip", ".tar", ".tgz", ".bin", ".npy"}
# A dataset's folder has these beside its data.
NOT_DATA = {"README.md", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}

PIECE = 1 << 14  # characters
# No token spans these places, so the pieces have the ids of the whole. The second is for text without spaces,
# where a tokenizer like SentencePiece then adds its mark for the start of a word.
CUTS = re.compile(r"(?<=\w)(?= \w)"), re.compile(r"(?<=\S\n)(?=\S)")


class Piece(NamedTuple):
    text: str
    starts: bool
    ends: bool


def cut_into_pieces(blocks: Iterable[str]) -> Iterator[Piece]:
    """The blocks are one document. An empty one gives no piece."""
    rest, starts = "", True
    for block in blocks:
        rest, at = rest + block, 0
        while len(rest) - at > 2 * PIECE:
            found = (place.search(rest, at + PIECE, at + 64 * PIECE) for place in CUTS)
            cut = next(filter(None, found), None)
            if not cut and len(rest) - at <= 64 * PIECE:
                break
            end = cut.start() if cut else at + 64 * PIECE
            yield Piece(rest[at:end], starts, ends=False)
            at, starts = end, False
        rest = rest[at:]
    if rest:
        yield Piece(rest, starts, ends=True)


def kind_of(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in OPENERS else path).suffix.lower()


def open_text(path: Path) -> IO[str]:
    """Invalid bytes become surrogates, so that `check_text` can say on which line they are."""
    opener: Callable[..., IO[str]] = OPENERS.get(path.suffix.lower(), open)
    return opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape", newline="")


def check_text(text: str, where: Path, line: int) -> str:
    if found := re.search("[\0\ud800-\udfff]", text):
        line += text.count("\n", 0, found.start())
        raise BadInputError(f"{where}, line {line}: this is not UTF-8 text; save it as UTF-8")
    return text


def text_blocks(path: Path) -> Iterator[str]:
    """CRLF reads as LF, as it does in train_gpt."""
    line = 1
    with open_text(path) as file:
        while block := file.read(4 * PIECE):
            while block.endswith("\r") and (more := file.read(1)):
                block += more
            yield check_text(block, path, line).replace("\r\n", "\n")
            line += block.count("\n")


Record = tuple[str, dict[str, Any]]  # where it is, and its fields


def line_records(path: Path) -> Iterator[Record]:
    """Unlike a table's reader, this lets the other fields change their type from line to line."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            where = f"{path}, line {number}"
            try:
                record = json.loads(check_text(line, path, number))
            except json.JSONDecodeError as error:
                raise BadInputError(f"{where} is not JSON: {error.msg}, at column {error.colno}") from None
            if not isinstance(record, dict):
                raise BadInputError(f'{where} is not an object, such as {{"text": "..."}}')
            yield where, record


def dataset_records(where: object, *arguments: str | None, **options: str) -> Iterator[Record]:
    for number, row in enumerate(datasets.load_dataset(*arguments, streaming=True, **options), 1):
        yield f"{where}, row {number}", row


def files_in(folder: Path) -> list[Path]:
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and path.name not in NOT_DATA
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    known = [path for path in files if kind_of(path) in LINES | TABLES | TEXTS]
    if not known:
        raise BadInputError(f"{folder} has no file that ends in {', '.join(sorted(LINES | TABLES | TEXTS))}")
    if others := sorted(set(files) - set(known)):
        print(f"Leaving out {len(others)} of the files in {folder}, such as {others[0]}", file=sys.stderr)
    if held_out := [path for path in known if re.match(r"(test|val|validation|dev)\b", path.name)]:
        print(f"Warning: {held_out[0]} becomes training data too; name files to avoid that", file=sys.stderr)
    return known


def find_sources(name: str) -> list[Path] | list[str]:
    """Returns files, or else the name of a dataset on the hub."""
    path = Path(name)
    if path.is_dir():
        return files_in(path)
    if path.exists() and kind_of(path) in NEITHER:
        raise BadInputError(f"{path} is a {kind_of(path)} file; give text, JSONL, parquet or a folder")
    if path.exists():
        return [path]
    is_like_a_file = kind_of(path) in LINES | TABLES | TEXTS | NEITHER or path.parent.exists()
    if is_like_a_file or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise BadInputError(f"cannot read {name}: no such file, and a dataset of the hub is OWNER/NAME")
    return [name]


@dataclass
class Reader:
    field: str | None
    subset: str | None
    split: str

    def pieces(self, source: Path | str) -> Iterator[Piece]:
        try:
            if isinstance(source, Path) and kind_of(source) not in LINES | TABLES:
                yield from cut_into_pieces(text_blocks(source))
            else:
                for text in self.texts(self.records(source)):
                    yield from cut_into_pieces([text])
        except BadInputError:
            raise
        except Exception as error:  # The libraries' errors have no common class.
            raise BadInputError(f"cannot read {source}: {first_line(error)}") from error

    def records(self, source: Path | str) -> Iterator[Record]:
        if isinstance(source, str):
            return dataset_records(source, source, self.subset, split=self.split)
        if kind_of(source) in LINES:
            return line_records(source)
        pattern = glob.escape(str(source.absolute()))
        return dataset_records(source, kind_of(source)[1:], data_files=pattern, split="train")

    def texts(self, records: Iterator[Record]) -> Iterator[str]:
        """The first record of a source decides the field. A null is an empty document."""
        field = self.field
        for where, record in records:
            field = field or choose_field(record, where)
            if field not in record:
                raise BadInputError(f'{where} has no field "{field}"; it has {", ".join(record) or "none"}')
            text = "" if record[field] is None else record[field]
            if not isinstance(text, str):
                raise BadInputError(f'{where}: "{field}" is not a string, but {str(text)[:40]}')
            if re.search("[\ud800-\udfff]", text):
                raise BadInputError(f'{where}: "{field}" has half of a surrogate pair, which is no character')
            yield text


def choose_field(record: dict[str, Any], where: str) -> str:
    strings = [name for name, value in record.items() if isinstance(value, str)]
    if "text" in record:
        return "text"
    if len(strings) == 1:  # In a file of chats, that may be an id.
        print(f"Taking the only string, {strings[0]!r}, such as {record[strings[0]][:60]!r}", file=sys.stderr)
        return strings[0]
    if strings:
        raise BadInputError(f"{where} has several strings; choose with --field: {', '.join(strings)}")
    raise BadInputError(f"{where} has no string for --field; it has {', '.join(record) or 'no fields'}")
