"""What a run is doing now, or how it ended. It reads only the ends of long files."""

import os
import statistics
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from distops.core.errors import PREEMPTED_CODE
from distops.insight.records import Count, Event, NodeRows, RankRow, Records, Time, Verdict

_TAIL_BYTES = 1 << 20
_SILENT_S = 30.0  # A supervisor writes every 2 s. The rest is for caches and clocks.
_STRAGGLES_S = 900.0
_STATES = {"stopped": "stopped by a signal", "gil": "holds the GIL", "lost": "its node is silent"}


class Checkpoint(msgspec.Struct):
    step: int
    time: float


class Status(msgspec.Struct):
    run_dir: str
    state: str  # starting, running, finished, preempted, stopped, failed, lost or unknown.
    attempt: int | None
    exit_code: int | None
    step: int | None
    last_step: int | None
    steps_per_s: float | None
    left_s: float | None
    checkpoint: Checkpoint | None
    verdict: Verdict | None
    metrics: dict[str, Any]
    ranks: list[RankRow]
    warnings: list[str]

    @property
    def is_live(self) -> bool:
        return self.state in ("starting", "running")


class _Logged(msgspec.Struct):
    time: Time
    step: Count | None = None
    metrics: dict[str, Any] = {}


def is_live(records: Records, nodes: Sequence[NodeRows]) -> bool:
    """The lock says so on the job's own machine, but not every file system shares locks."""
    if records.dir.is_claimed():
        return True
    if records.dir.holder().get("host") in (None, os.uname().nodename):
        return False
    fresh = (node for node in nodes if time.time() - node.time < _SILENT_S)
    return any(row.state != "ended" for node in fresh for row in node.ranks)


def read_status(records: Records) -> Status:
    events, nodes = records.events(tail_bytes=_TAIL_BYTES), records.nodes()
    starts = [n for n, event in enumerate(events) if event.event == "attempt_started"]
    current = events[starts[-1] :] if starts else events
    attempt = current[0].attempt if current else None
    nodes = [node for node in nodes if attempt in (None, node.attempt)]
    if starts and all(node.time < current[0].time for node in nodes):
        nodes = []  # Without our launcher every attempt is number 0, and writes no rows.
    end = next((event for event in reversed(current) if event.event == "attempt_ended"), None)
    is_running = is_live(records, nodes)
    rows = _rows(nodes, is_running)
    _mark_the_odd(rows, current, end.verdict if end else None)

    logged = _latest_metrics(records)
    known_step = (end and end.step) or (logged[-1].step if logged else None)
    step = max((row.step for row in rows if row.step), default=known_step)
    rate = _rate(rows, logged)
    last_step = next((row.last_step for row in rows if row.last_step), None)
    has_end = is_running and rate and step and last_step
    return Status(
        run_dir=str(records.dir.path),
        state=_state(is_running, bool(rows or logged), end, has_begun=bool(starts)),
        attempt=attempt,
        exit_code=end.exit_code if end and not is_running else None,
        step=step,
        last_step=last_step,
        steps_per_s=rate,
        left_s=max((last_step or 0) - (step or 0), 0) / (rate or 1) if has_end else None,
        checkpoint=_last_checkpoint(records, events),
        verdict=end.verdict if end else None,
        metrics={
            name: value
            for record in logged
            for name, value in record.metrics.items()
            if not isinstance(value, dict)
        },
        ranks=rows,
        warnings=list(records.warnings),
    )


def _state(is_running: bool, shows_life: bool, end: Event | None, *, has_begun: bool) -> str:
    if is_running:
        return "running" if shows_life and end is None else "starting"
    if end is None:
        return "lost" if has_begun else "unknown"
    if end.verdict and end.verdict.kind == "stopped":
        return "stopped"
    return {0: "finished", PREEMPTED_CODE: "preempted"}.get(end.exit_code or 0, "failed")


def _rows(nodes: Sequence[NodeRows], is_running: bool) -> list[RankRow]:
    newest = time.time() if is_running else max((node.time for node in nodes), default=0)
    for node in nodes:
        for row in node.ranks:
            row.host = node.host
            if row.state != "ended" and (newest - node.time > _SILENT_S or not is_running):
                row.state = "lost"
    return sorted((row for node in nodes for row in node.ranks), key=lambda row: row.rank)


def _mark_the_odd(
    rows: Sequence[RankRow], events: Sequence[Event], verdict: Verdict | None
) -> None:
    def typical(name: str) -> float:
        return float(statistics.median([v for row in rows if (v := getattr(row, name))] or [0]))

    step, step_s, host_gib, device_gib = map(typical, ("step", "step_s", "host_gib", "device_gib"))
    since = events[-1].time - _STRAGGLES_S if events else 0
    stragglers = {e.rank for e in events if e.event == "straggler" and e.time > since}
    culprits = {verdict.rank, *verdict.stuck} if verdict else set()
    are_all_lost = all(row.state == "lost" for row in rows)
    # The nodes do not write at the same moment.
    leeway = 2 + (5 / step_s if step_s and len({row.host for row in rows}) > 1 else 0)
    for row in rows:
        reasons = (
            ("root cause", row.rank in culprits),
            (_STATES.get(row.state, ""), row.state in _STATES and not are_all_lost),
            ("behind", row.step is not None and row.step <= step - leeway),
            ("straggler", row.rank in stragglers),
            ("slow", 0 < 1.5 * step_s < (row.step_s or 0)),
            ("host memory", (row.host_gib or 0) > 1.5 * host_gib + 0.25),
            ("device memory", (row.device_gib or 0) > 1.2 * device_gib + 0.25),
        )
        row.odd = ", ".join(reason for reason, holds in reasons if holds)


def _latest_metrics(records: Records) -> list[_Logged]:
    path = records.dir.metrics
    lines = [line for line in records.lines(path, tail_bytes=_TAIL_BYTES) if line.strip()][-20:]
    logged: list[_Logged] = []
    for record in filter(None, (records.parse(path, line, _Logged) for line in lines)):
        logged = [] if record.step is None else [*logged, record]  # A rewind has no step.
    return logged


def _rate(rows: Sequence[RankRow], logged: Sequence[_Logged]) -> float | None:
    if times := [row.step_s for row in rows if row.step_s]:
        return 1 / statistics.median(times)
    own = (record.metrics.get("time/step_s") for record in logged)
    if times := [step_s for step_s in own if type(step_s) is float and step_s > 0]:
        return 1 / statistics.median(times)
    if not logged or (took_s := logged[-1].time - logged[0].time) <= 1:
        return None
    return max((logged[-1].step or 0) - (logged[0].step or 0), 0) / took_s or None


def _last_checkpoint(records: Records, events: Sequence[Event]) -> Checkpoint | None:
    """A `Checkpointer` without a run leaves no event."""
    for event in reversed(events):
        if event.event == "saved" and event.step is not None:
            return Checkpoint(event.step, event.time)
    for folder in sorted(records.dir.checkpoints.glob("step-[0-9]*"), reverse=True):
        step, manifest = folder.name[5:].partition(".")[0], folder / "manifest.json"
        if step.isdecimal() and manifest.exists():
            return Checkpoint(int(step), manifest.stat().st_mtime)
    return None
