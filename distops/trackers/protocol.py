"""What a sink for metrics does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol


class Tracker(Protocol):
    """Only the main rank has trackers, and each is called from one background thread of its own.

    A subclass overrides what it needs; only `log` is required.
    """

    def start(self, directory: Path, config: Mapping[str, Any]) -> None:
        """Open up, given the run directory and the config without its secrets."""
        return

    def log(self, metrics: Mapping[str, Any], step: int) -> None:
        """Each value is an int, a float, a `Histogram`, a `Text` or an `Image`."""

    def rewind(self, step: int) -> None:
        """The run goes on after `step`, and what it logged beyond that is void."""
        return

    def flush(self) -> None:
        """Called a few times a second."""
        return

    def close(self, exit_code: int) -> None:
        """The job is ending with this code."""
        return
