"""When to save and when to stop, decided alike on every rank."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any

import numpy as np

from distops.backends.protocol import Backend
from distops.core import probe
from distops.core.durations import parse_duration
from distops.core.errors import DistopsError, positive
from distops.core.logs import get_logger
from distops.core.signals import PREEMPTIONS

# Ranks confer about this often. At every step it would cost a quick one several percent.
_CONFER_S, _MAX_STEPS_BETWEEN = 1.0, 50


class Cadence:
    def __init__(self, backend: Backend, save_every: int | float | None) -> None:
        """`save_every` is a number of steps as an int, or of seconds as a float."""
        self._backend, self._save_every = backend, save_every
        self.stop_signal: int | None = None  # Once all ranks know of it.
        self.is_heeded = save_every is None  # Whether the script has looked, or has saved.
        self._received = 0
        self._previous: dict[int, Any] = {}
        self._saved_at = self._conferred_at = time.monotonic()
        self._interval, self._steps_left = 1, 0
        # After the framework has joined, so that this replaces JAX's own handler.
        if threading.current_thread() is threading.main_thread():
            self._pid = os.getpid()
            for signum in PREEMPTIONS:
                self._previous[signum] = signal.signal(signum, self._on_signal)
            probe.report_run(is_open=True, has_own_handler=callable(self._previous[signal.SIGTERM]))

    def is_save_due(self, step: int) -> bool:
        """Collective, before each step."""
        is_due = type(self._save_every) is int and step % self._save_every == 0
        self._steps_left -= 1
        if self._steps_left > 0 and self._backend.size > 1:
            return is_due
        now = time.monotonic()
        is_late = type(self._save_every) is float and now - self._saved_at >= self._save_every
        mine = np.array([self._received, is_late, now - self._conferred_at], float)
        signum, is_any_late, elapsed_s = self._backend.stack(mine).max(0).tolist()
        fitting = int(_CONFER_S * self._interval / max(elapsed_s, 1e-6))
        self._interval = self._steps_left = max(
            min(fitting, 2 * self._interval, _MAX_STEPS_BETWEEN), 1
        )
        self._conferred_at = now
        self.stop_signal = int(signum) or None
        if is_any_late:
            self._saved_at = now
        return is_due or bool(signum or is_any_late)

    def forget_pace(self) -> None:
        """Another loop's steps may be far slower."""
        self._interval, self._steps_left = 1, 0

    def note_saved(self) -> None:
        self._saved_at, self.is_heeded = time.monotonic(), True

    def note_due(self, step: int) -> None:
        """After a step at which to save."""
        if not (self.is_heeded or self.stop_signal) and self._backend.rank == 0:
            get_logger("distops").warning(
                "step %s was not saved, for save_every does not save by itself: add "
                "`if run.should_save: run.save(state)` to the loop.",
                f"{step:,}",
            )
        self.is_heeded = True

    def close(self) -> None:
        if self._previous and threading.current_thread() is threading.main_thread():
            for signum, handler in self._previous.items():
                signal.signal(signum, signal.SIG_DFL if handler is None else handler)
            self._previous = {}
            probe.report_run(is_open=False)

    def _on_signal(self, signum: int, frame: FrameType | None) -> None:
        previous = self._previous.get(signum)
        if os.getpid() != self._pid:  # A forked child, which has no steps to finish.
            signal.signal(signum, signal.SIG_DFL if previous is None else previous)
            signal.raise_signal(signum)
            return
        is_repeated, self._received = signum == self._received, signum
        is_supervised = probe.report("stop_requested", {"signal": signum})
        # A launcher counts them itself.
        if signum == signal.SIGINT and is_repeated and not is_supervised:
            raise KeyboardInterrupt
        if signum == signal.SIGINT and not is_supervised and self._backend.rank == 0:
            os.write(2, b"\ndistops: saving and stopping. Press Ctrl-C again to stop at once.\n")
        if callable(previous) and previous is not signal.default_int_handler:
            previous(signum, frame)


def parse_save_every(value: Any) -> int | float | None:
    if value is None:
        return None
    if not isinstance(value, str) or value.strip().isdecimal():
        return positive("save_every", int(value) if isinstance(value, str) else value)
    try:
        return parse_duration(value)
    except DistopsError as error:
        raise DistopsError(f"save_every={error}, nor a number of steps.") from None
