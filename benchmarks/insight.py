"""`distops status` and `report` on a made-up run that is huge in every way, and on a tenth."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from report import limit

NAMES = ["loss", "grad_norm", "lr", "time/step_s", *(f"eval/task_{n}" for n in range(6))]


def make_run(run, steps, ranks, log_bytes):
    for folder in ("logs", "events", "status"):
        (run / folder).mkdir()
    with (run / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            metrics = {name: (n + 1) / step**0.3 for n, name in enumerate(NAMES)}
            file.write(
                json.dumps({"format": 1, "step": step, "time": step, "metrics": metrics}) + "\n"
            )
    events = [
        {"event": "attempt_started", "time": 0},
        {"event": "first_step", "time": 1, "step": 1},
    ]
    events += ({"event": "saved", "time": n, "step": n} for n in range(100, steps, 100))
    (run / "events/node-0000.jsonl").write_text("".join(f"{json.dumps(e)}\n" for e in events))
    row = {"pid": 1, "state": "ended", "seen_at": steps, "step": steps, "step_s": 1, "host_gib": 2}
    for first in range(0, ranks, 8):
        rows = [{**row, "rank": rank} for rank in range(first, first + 8)]
        node = {"time": steps, "attempt": 0, "host": f"n{first}", "ranks": rows}
        (run / f"status/from-rank-{first}.json").write_text(json.dumps(node))
    line = "2026-01-01 00:00:00,000 INFO main: a line of the usual length, with a loss of 0.1234\n"
    for rank in range(ranks):
        (run / f"logs/rank-{rank:04d}.log").write_text(line * (log_bytes // ranks // len(line)))


def measure(*command):
    """Its seconds, and its peak memory in MB."""
    start = time.perf_counter()
    process = subprocess.Popen(["distops", *command], stdout=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0
    return time.perf_counter() - start, usage.ru_maxrss / 1024


for size in ((100_000, 104, 10**8), (1_000_000, 1024, 10**9)):
    with tempfile.TemporaryDirectory() as folder:
        make_run(Path(folder), *size)
        os.sync()
        for name, most_s in (("status", 1), ("report", 10)):
            seconds, megabytes = zip(*(measure(name, folder) for _ in range(3)), strict=True)
            what = f"{name}, {size[0]:,} steps, {size[1]:,} ranks, {size[2] / 1e9:g} GB of logs"
            limit(what, seconds, unit="s", at_most=most_s)
            limit(what, megabytes, unit="MB")
