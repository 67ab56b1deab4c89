"""A zip for a bug report: what explains a run, without its checkpoints or secrets."""

import json
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from distops.core.secrets import REDACTED, is_secret_name, redact, redact_log
from distops.insight.records import Records

_PATTERNS = (
    *("run.json", "config.json", "verdict.json", "model.txt", "metrics.jsonl"),
    *("events/*.jsonl", "status/*.json", "errors/*.json", "logs/*.log"),
)
_FILE_BYTES, _LOGS_BYTES, _LEAST_BYTES = 4 << 20, 32 << 20, 8 << 10


def write_bundle(records: Records, target: BinaryIO) -> int:
    """Gives the number of files. Of a long one it takes the start and the end."""
    root = records.dir.path
    paths = [path for pattern in _PATTERNS for path in sorted(root.glob(pattern))]
    share = max(_LOGS_BYTES // max(sum(path.suffix == ".log" for path in paths), 1), _LEAST_BYTES)
    verdict = records.json(records.dir.verdict, dict) or {}
    culprits = records.dir.log(verdict["rank"]) if type(verdict.get("rank")) is int else None
    # Values that only this shell knows to be secrets.
    known = [
        text
        for name, text in os.environ.items()
        if is_secret_name(name) and len(text) >= 8 and name != "PWD"
    ]
    own_secrets = re.compile("|".join(map(re.escape, known)) or r"(?!)")
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in paths:
            limit = (
                min(share, _FILE_BYTES)
                if path.suffix == ".log" and path != culprits
                else _FILE_BYTES
            )
            try:
                if path.resolve() != path or not path.is_file():
                    raise OSError("it is a link, or no file")
                text = "".join(_without_secrets(path, _ends_of(path, limit)))
            except OSError as error:
                records.warn(path, f"left out: {error}")
                continue
            archive.writestr(
                f"{root.name}/{path.relative_to(root)}", own_secrets.sub(REDACTED, text)
            )
        return len(archive.namelist())


def _ends_of(path: Path, limit: int) -> str:
    with path.open("rb") as file:
        if (size := os.fstat(file.fileno()).st_size) <= limit:
            return file.read(limit).decode(errors="replace")
        # Whole lines, since half of a secret would not be known for one.
        head = file.read(limit // 4).rpartition(b"\n")[0]
        file.seek(size - limit * 3 // 4)
        tail = file.read(limit * 3 // 4).partition(b"\n")[2]
    gap = (
        f"\n[{size - len(head) - len(tail):,} bytes left out]\n"
        if path.suffix != ".jsonl"
        else "\n"
    )
    return head.decode(errors="replace") + gap + tail.decode(errors="replace")


def _without_secrets(path: Path, text: str) -> Iterator[str]:
    if path.suffix not in (".json", ".jsonl"):
        yield redact_log(text)
        return
    for part in text.splitlines(keepends=True) if path.suffix == ".jsonl" else [text]:
        try:
            indent = 2 if path.suffix == ".json" else None
            yield json.dumps(redact(json.loads(part)), indent=indent) + "\n"
        except (ValueError, RecursionError):  # It is damaged, which the reader may want to see.
            yield redact_log(part)
