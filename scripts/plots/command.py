"""Runs a script as a command. It does not need matplotlib."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

from readers.runs import RunError


def printable(text: str) -> str:
    """Replaces control characters and invalid UTF-8, which a path can hold but SVG and HTML cannot."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)


def with_status(main: Callable[[list[str]], None], arguments: list[str]) -> int:
    """Runs `main`, and returns an exit status as train_gpt does: 2 for bad input, 1 if the system failed."""
    try:
        main(arguments)
    except (RunError, OSError) as error:
        print(f"{Path(sys.argv[0]).name}: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, RunError) else 1
    except KeyboardInterrupt:
        return 130
    return 0
