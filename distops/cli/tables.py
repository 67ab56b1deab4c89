"""Plain tables, which read the same on a terminal and in a pipe, but for their colours."""

import os
import sys
from collections.abc import Iterable, Sequence

from distops.core.text import printable

_CODES = {"red": 31, "green": 32, "yellow": 33, "cyan": 36}


def paint(text: str, colour: str | None) -> str:
    is_wanted = colour and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return f"\x1b[{_CODES[colour]}m{text}\x1b[0m" if colour and is_wanted else text


def print_table(rows: Sequence[Sequence[str]], colours: Sequence[str | None] = ()) -> None:
    cells = [list(map(printable, row)) for row in rows]
    widths = [min(max(map(len, column)), 80) for column in zip(*cells, strict=True)]
    for row, colour in zip(cells, colours or [None] * len(cells), strict=True):
        print(paint("  ".join(map(str.ljust, row, widths)).rstrip(), colour))


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
