"""Reads files that a person typed, or that a killed process left."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distops.core.errors import DistopsError

MAX_TYPED_BYTES = 1 << 20


def read_typed(path: Path, flag: str, *, errors: str = "strict") -> str:
    """The file that `flag` names, as editors save it: UTF-8 or UTF-16, with any line endings."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TYPED_BYTES + 1)
    except OSError as error:
        raise DistopsError(f"cannot read {path} ({error.strerror}): check {flag}.") from None
    if len(data) > MAX_TYPED_BYTES:
        raise DistopsError(f"{path} is larger than 1 MiB: shorten it, or check {flag}.")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DistopsError(f"{path}, line {line}: this is not UTF-8; save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_lines(path: Path) -> Iterator[dict[str, Any] | None]:
    """Each line's object, or None for a line that is torn or damaged."""
    with path.open("rb") as file:
        for line in filter(bytes.strip, file):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            yield record if isinstance(record, dict) else None
