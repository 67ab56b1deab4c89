"""A run's way from step to step and to its end: what its parts do at each boundary."""

import atexit
import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from distops.backends.protocol import Backend
from distops.core import probe
from distops.core.errors import DistopsError, Preempted, Stopped
from distops.core.logs import get_logger
from distops.core.rundir import RunDir
from distops.determinism import streams
from distops.run.cadence import Cadence
from distops.run.data import Data
from distops.run.feed import Feed
from distops.run.journal import record_end
from distops.run.meter import Meter
from distops.run.persistence import Persistence


@dataclass(eq=False)
class Course:
    backend: Backend
    directory: RunDir
    data: Data
    meter: Meter
    cadence: Cadence
    persistence: Persistence
    step: int = 0
    should_save: bool = False
    is_resumed: bool = False  # And has made no step since.
    is_in_loop: bool = False
    _is_step_open: bool = False
    _is_closed: bool = False

    def __post_init__(self) -> None:
        atexit.register(self._record_crash)

    def loop(self, feed: Feed) -> Iterator[Any]:
        self.is_in_loop = True
        self.cadence.forget_pace()
        self.meter.last_step = feed.last_step
        self.meter.begin_loop(self.step)
        try:
            with contextlib.closing(iter(feed)) as items:
                for item, is_last in items:
                    self._begin_step(self.step + 1, is_last=is_last)
                    yield item
                    self.end_step()
            self.meter.flush(self.step)
        finally:
            self.is_in_loop = False
            self.meter.end_loop()

    def advance(self, step: int) -> None:
        if not self._is_step_open:
            self.meter.begin_loop(step - 1)
        self.end_step()
        self._begin_step(step, is_last=False)

    def end_step(self) -> None:
        """Collective. Raises where the job was told to stop."""
        if not self._is_step_open:
            return
        self._is_step_open = False
        self.meter.end_step(self.step)
        if self.should_save:
            self.cadence.note_due(self.step)
        if signum := self.cadence.stop_signal:
            self.meter.flush(self.step)
            self.persistence.wait()
            is_saved = self.persistence.saved_step == self.step
            stop = Preempted(self.step) if is_saved else Stopped(signum, self.step)
            if self.backend.rank == 0:
                get_logger("distops").warning("%s", stop)
            raise stop

    def resume_after(self, step: int) -> None:
        self.step, self.is_resumed, self._is_step_open = step, True, False
        self.meter.resume(step)

    def note_foreign_save(self, folder: str, blocked_s: float) -> None:
        """Collective. Another library has saved. Ends the run if the job was told to stop."""
        self.meter.secure(self.step)
        self.persistence.note_foreign(self.step, folder, blocked_s)
        if self.cadence.stop_signal:
            with self._abandoning_on_error():
                self.end_step()
            self.close()

    def check_open(self) -> None:
        if self._is_closed:
            raise DistopsError("this run is closed: use it inside its `with` block.")

    def close(self) -> None:
        """Collective."""
        if self._is_closed:
            return
        with self._abandoning_on_error():
            self.backend.barrier()  # One rank may have had much more to do.
            self.meter.flush(self.step)
            self.persistence.wait()
        self.abandon(None)
        self.backend.leave()

    def abandon(self, error: BaseException | None) -> None:
        """Local."""
        self._is_closed = True
        atexit.unregister(self._record_crash)
        self.meter.close(0 if error is None else probe.describe(error)["code"])
        self.persistence.release()
        record_end(self.directory, self.step, error)
        self.directory.release()
        if not self.cadence.stop_signal:  # Or a repeated signal would spoil the exit code.
            self.cadence.close()

    def _begin_step(self, step: int, *, is_last: bool) -> None:
        self.check_open()
        self.should_save = self.cadence.is_save_due(step) or is_last
        self.step, self._is_step_open, self.is_resumed = step, True, False
        probe.report_step(step)
        self.meter.begin_step(step)
        self.data.begin_step(step)
        if self.data.is_seeded:
            # By step, so that nothing drawn between a save and the next step can spoil a resume.
            streams.reseed(streams.derive(self.data.seed, self.data.rank, step), devices=True)

    @contextlib.contextmanager
    def _abandoning_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.abandon(error)
            raise

    def _record_crash(self) -> None:
        """At the exit, for a run without a `with` block, such as a Trainer's."""
        if error := getattr(sys, "last_value", None):
            record_end(self.directory, self.step, error)
