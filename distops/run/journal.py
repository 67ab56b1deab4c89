"""The main rank's entries in the run's events."""

from typing import Any

from distops.core import events
from distops.core.logs import get_logger
from distops.core.ranks import world
from distops.core.rundir import RunDir


def record_event(run_dir: RunDir, event: str, **fields: Any) -> None:
    if not world().is_main:
        return
    try:
        events.record(run_dir, "rank-0000", event, attempt=world().attempt, **fields)
    except OSError as error:
        get_logger("distops").warning("cannot record an event: %s", error)
