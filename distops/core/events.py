"""What happened to a run, as JSON lines under `events/`. Each writer has a file of its own."""

import json
import time
from typing import Any

from distops.core.reading import read_json_lines
from distops.core.rundir import FORMAT, RunDir
from distops.core.writing import append


def record(run_dir: RunDir, writer: str, event: str, **fields: Any) -> None:
    line = json.dumps({"format": FORMAT, "time": time.time(), "event": event, **fields})
    append(run_dir.events / f"{writer}.jsonl", f"{line}\n".encode())


def read(run_dir: RunDir) -> list[dict[str, Any]]:
    """Every whole event, oldest first."""
    files = sorted(run_dir.events.glob("*.jsonl"))
    events = [event for file in files for event in read_json_lines(file) if event]
    return sorted((e for e in events if isinstance(e.get("time"), float)), key=lambda e: e["time"])


def next_attempt(run_dir: RunDir) -> int:
    numbers = [event.get("attempt") for event in read(run_dir)]
    return max((number for number in numbers if isinstance(number, int)), default=-1) + 1
