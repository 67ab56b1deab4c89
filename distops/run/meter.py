"""A run's metrics: collected on every rank, merged on a schedule, written by the main rank."""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from distops.backends.protocol import Backend
from distops.core.rundir import RunDir
from distops.metrics.memory import memory_stats
from distops.metrics.reducer import Reducer
from distops.metrics.values import Mean
from distops.metrics.window import Window
from distops.trackers.console import Console
from distops.trackers.protocol import Tracker
from distops.trackers.writer import Writer


class Meter:
    def __init__(
        self,
        backend: Backend,
        directory: RunDir,
        trackers: list[Tracker],
        config: Mapping[str, Any],
        log_every: int,
    ) -> None:
        self.window = Window()
        self._reducer = Reducer(backend, keeps_steps=True)
        self._log_every = log_every
        self._progress: tuple[int, int | None] | None = None
        self._last_step: int | None = None
        self._has_stepped = False
        self._since, self._since_step = time.time(), 0
        console = Console(lambda: self._progress)
        self._writer = Writer(directory.path, trackers=[console, *trackers], config=config)

    def begin_loop(self, step: int, last_step: int | None) -> None:
        self._last_step = last_step
        self._since, self._since_step = time.time(), step

    def begin_step(self, step: int) -> None:
        if not self._has_stepped:
            # Not sooner: a run that is only opened, to evaluate it, keeps its curves.
            self._writer.rewind(step - 1)
            self._has_stepped = True
        self._progress = (step, self._last_step)

    def end_step(self, step: int) -> None:
        if step % self._log_every == 0:
            self.flush(step)

    def end_loop(self) -> None:
        if self._progress is not None:
            self._since_step = self._progress[0]
        self._progress = None

    def flush(self, step: int) -> None:
        """Collective."""
        self.window.settle()  # The steps are not over until the device is through.
        now = time.time()
        if steps := step - self._since_step:
            self.window.add(
                {"time/step_s": Mean((now - self._since) / steps), **memory_stats()}, step
            )
        merged = self._reducer.merge(self.window.take(), since=self._since, at=now)
        self._since, self._since_step = now, step
        by_step: dict[int, dict[str, Any]] = defaultdict(dict)
        for name, value in merged.values.items():
            by_step[merged.steps[name]][name] = value
        for logged_at in sorted(by_step):
            self._writer.log(by_step[logged_at], logged_at)

    def close(self, exit_code: int) -> None:
        self._writer.close(exit_code)
