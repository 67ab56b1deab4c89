"""Append-only files of one JSON object a line, which stay readable when a writer is killed."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO


def open_for_append(path: Path) -> BinaryIO:
    """Unbuffered, and starting on a fresh line even after a torn one."""
    file = path.open("a+b", buffering=0)
    try:
        size = file.tell()
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            file.write(b"\n")
    except OSError:
        file.close()
        raise
    return file


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


def read(path: Path) -> Iterator[dict[str, Any] | None]:
    """Each line's object, or None for a line that is torn or damaged."""
    with path.open("rb") as file:
        for line in file:
            if line.strip():
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    record = None
                yield record if isinstance(record, dict) else None
