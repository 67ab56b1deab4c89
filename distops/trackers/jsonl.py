"""`metrics.jsonl`, the run's own record: its writer and its reader."""

import bisect
import json
import math
import os
import re
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from distops.core.errors import DistopsError
from distops.core.logs import get_logger
from distops.core.reading import read_json_lines
from distops.core.rundir import FORMAT, RunDir, StrPath
from distops.core.writing import open_for_append, write_all
from distops.metrics.histogram import Histogram
from distops.metrics.media import Image, Text
from distops.trackers.protocol import Tracker

_strict_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
_BATCH_LINES = 256


class JsonLines(Tracker):
    def start(self, directory: Path, config: Mapping[str, Any]) -> None:
        self._run_dir = RunDir(directory)
        self._file: BinaryIO | None = None
        self._lines: list[str] = []

    def log(self, metrics: Mapping[str, Any], step: int) -> None:
        record = {"format": FORMAT, "step": step, "time": round(time.time(), 3), "metrics": metrics}
        try:
            line = _strict_json(record)
        except (TypeError, ValueError):  # Not only finite numbers.
            record["metrics"] = {name: self._encode(name, v, step) for name, v in metrics.items()}
            line = _strict_json(record)
        self._lines.append(line)
        if len(self._lines) >= _BATCH_LINES:
            self.flush()

    def rewind(self, step: int) -> None:
        if self._lines or self._run_dir.metrics.exists():
            self._lines.append(
                _strict_json({"format": FORMAT, "rewind": step, "time": time.time()})
            )

    def flush(self) -> None:
        if not self._lines:
            return
        lines, self._lines = self._lines, []
        try:
            self._file = self._file or open_for_append(self._run_dir.metrics)
            write_all(self._file.fileno(), "\n".join([*lines, ""]).encode())
        except OSError:
            self._close_file()  # Opening it again ends a torn line.
            raise

    def close(self, exit_code: int) -> None:
        self.flush()
        self._close_file()

    def _close_file(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def _encode(self, name: str, value: Any, step: int) -> Any:
        if isinstance(value, Text):
            return {"text": value.text}
        if isinstance(value, Histogram):
            facts = ("count", "nonfinite", "mean", "std", "min", "max")
            summary = {fact: _encode_number(getattr(value, fact)) for fact in facts}
            return {"histogram": {**summary, "counts": value.counts.tolist()}}
        if isinstance(value, Image):
            # The checksum keeps apart names that differ only in what a file name cannot hold.
            mark = zlib.crc32(name.encode(errors="backslashreplace"))
            stem = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:80]
            path = self._run_dir.media / f"{stem}-{mark:08x}-{step:08d}.png"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(value.png)
            return {"image": str(path.relative_to(self._run_dir.path))}
        return _encode_number(value)


def read_metrics(run_dir: StrPath) -> dict[str, list[tuple[int, Any]]]:
    """Local. `{name: [(step, value), ...]}`, without the steps that a resume rewound.

    A text comes as a str, an image as its path, and a histogram as a dict.
    """
    directory = RunDir(run_dir)
    if not directory.path.is_dir():
        raise DistopsError(f"there is no run directory {os.fspath(run_dir)!r}: check the path.")
    curves: dict[str, list[tuple[int, Any]]] = {}
    damaged = 0
    for record in read_json_lines(directory.metrics) if directory.metrics.exists() else ():
        try:
            _apply(record or {}, curves, directory)
        except (LookupError, TypeError, ValueError, AttributeError):
            damaged += 1
    if damaged:
        get_logger("distops").warning("%s: skipped %d torn lines", directory.metrics, damaged)
    return {name: curve for name, curve in curves.items() if curve}


def _apply(record: dict[str, Any], curves: dict[str, list[tuple[int, Any]]], at: RunDir) -> None:
    if record["format"] > FORMAT:
        raise DistopsError(
            f"{at.metrics} has the newer format {record['format']}: upgrade distops."
        )
    if "rewind" in record:
        for curve in curves.values():
            del curve[bisect.bisect(curve, record["rewind"], key=_step_of) :]
        return
    step = int(record["step"])
    for name, encoded in record["metrics"].items():
        curve, point = curves.setdefault(name, []), (step, _decode(encoded, at))
        if not curve or curve[-1][0] < step:
            curve.append(point)
        else:
            index = bisect.bisect_left(curve, step, key=_step_of)
            curve[index : index + (curve[index][0] == step)] = [point]


def _step_of(point: tuple[int, Any]) -> int:
    return point[0]


def _encode_number(value: float) -> float | str:
    """Strict JSON has no NaN and no infinity, so they go as "nan", "inf" and "-inf"."""
    return value if isinstance(value, int) or math.isfinite(value) else str(value)


def _decode(encoded: Any, run_dir: RunDir) -> Any:
    if not isinstance(encoded, dict):
        return float(encoded) if isinstance(encoded, str) else encoded
    if "histogram" in encoded:
        return {fact: _decode(value, run_dir) for fact, value in encoded["histogram"].items()}
    return run_dir.path / encoded["image"] if "image" in encoded else encoded["text"]
