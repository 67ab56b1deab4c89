"""Plain tables, which read the same on a terminal and in a pipe."""

from collections.abc import Sequence


def print_table(rows: Sequence[Sequence[str]]) -> None:
    # Names from a file must not reach the terminal as commands.
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 80) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
