"""All that the supervisor knows about one rank."""

import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

from distops.core.channel import Message
from distops.core.failures import LOST_PEER
from distops.launcher import tracebacks
from distops.launcher.output import RankOutput
from distops.launcher.verdict import Ending

_IDLE_SHARE = 0.05  # Of one core. Heartbeats and the probe use far less, and any work far more.
_REPORTED_FIELDS = ("kind", "code", "message", "traceback", "lost_peer")


class Rank:
    def __init__(self, number: int, output: RankOutput, error_file: Path) -> None:
        self.number, self.output, self._error_file = number, output, error_file
        self.pid = 0
        self.returncode: int | None = None
        self.status: Message = {}
        self.is_idle = False
        self.hook_done_at: float | None = None  # None while its exception hook may be running.
        self.is_being_stopped = False
        self._is_wound_up = False
        self._farewells = 0
        self._ending: Ending | None = None
        self._status_at = time.monotonic()
        self._step_counter: int | None = None

    @property
    def is_alive(self) -> bool:
        return self.returncode is None

    @property
    def has_left(self) -> bool:
        return not self.is_alive or self._is_wound_up or bool(self.status.get("is_leaving"))

    @property
    def owes_farewell(self) -> bool:
        return self.is_alive and self._farewells > 0

    @property
    def step(self) -> int | None:
        if self._step_counter is None:
            return None
        return int.from_bytes(os.pread(self._step_counter, 8, 0), sys.byteorder)

    def ending(self) -> Ending | None:
        """What the rank said or its exit showed; failing that, what it was last seen doing."""
        if self._ending is not None:
            return self._ending
        if unwinding := self.status.get("unwinding"):
            fields = {name: unwinding[name] for name in _REPORTED_FIELDS if name in unwinding}
            return self._make_ending(**fields, is_certain=False)
        if self.status.get("left_group") or self.status.get("is_leaving"):
            return self._make_ending(kind="exit", code=0, is_certain=False)
        return None

    def receive(self, message: Message, fds: list[int]) -> None:
        now = time.monotonic()
        match message["type"]:
            case "ending":
                fields = {name: message[name] for name in _REPORTED_FIELDS if name in message}
                ending = self._make_ending(**fields)
                if ending.kind != "exit":
                    self.output.hide(ending.traceback)
                if ending.kind != "exception":
                    self.hook_done_at = now
                self._record(ending)
            case "hook_done":
                self.hook_done_at = now
            case "farewells":
                self._farewells = message["count"]
            case "wound_up":
                self._is_wound_up = True
            case "step_counter":
                self.close_step_counter()
                self._step_counter = fds[0]
            case "status" if not self.is_being_stopped:
                used_s = message["cpu_s"] - self.status.get("cpu_s", 0.0)
                self.is_idle = used_s <= _IDLE_SHARE * (now - self._status_at)
                self.status, self._status_at = message, now

    def exited(self, returncode: int) -> None:
        self.returncode = returncode
        self.hook_done_at = self.hook_done_at or time.monotonic()
        if self._ending is not None and self._ending.is_failure:
            if returncode > 0 and self._ending.kind == "exception" and not self.is_being_stopped:
                self._ending = self._ending._replace(code=returncode)  # The hook may choose it.
        elif returncode == 0:
            self._record(self._make_ending(kind="exit", code=0))
        else:
            self._record(self._read_last_words(returncode))

    def close_step_counter(self) -> None:
        if self._step_counter is not None:
            os.close(self._step_counter)
            self._step_counter = None

    def _record(self, ending: Ending) -> None:
        if self.is_being_stopped:
            return  # Whatever a rank does about our signal is no cause of anything.
        if self._ending is None or (ending.is_failure and not self._ending.is_failure):
            self._ending = ending

    def _read_last_words(self, returncode: int) -> Ending:
        """For a rank that could not report: it crashed, called `os._exit`, or has no probe."""
        log = self.output.stderr_tail()
        traceback, message = "", ""
        if returncode > 0:
            traceback, message = tracebacks.last_traceback(log)
            traceback, message = self._read_error_file() or (traceback, message)
        kind = "signal" if returncode < 0 else "exception" if traceback else "exit"
        traceback = traceback or tracebacks.fatal_stack(log)
        before_dump = log.rpartition("Fatal Python error:")[0] or log
        last_lines = before_dump.strip().splitlines()[-60:]
        # Frameworks abort when they lose a peer. Any other signal is the rank's own misfortune.
        may_be_victim = returncode > 0 or -returncode == signal.SIGABRT
        evidence = traceback if kind == "exception" else "\n".join(last_lines)
        if may_be_victim and not message and last_lines:
            message = "\n".join(["its last lines on stderr:", *last_lines[-4:]])
        return self._make_ending(
            kind=kind,
            code=returncode if returncode > 0 else 128 - returncode,
            message=message,
            traceback=traceback,
            lost_peer=may_be_victim and bool(LOST_PEER.search(evidence)),
        )

    def _read_error_file(self) -> tuple[str, str] | None:
        """What torch's `@record` wrote."""
        try:
            error = json.loads(self._error_file.read_bytes())["message"]
            return str(error["extraInfo"]["py_callstack"]), str(error["message"])
        except (OSError, ValueError, LookupError, TypeError):
            return None  # Few programs write one.

    def _make_ending(self, **fields: Any) -> Ending:
        place = {"host": os.uname().nodename, "pid": self.pid, "step": self.step}
        return Ending(self.number, at=time.monotonic(), **place, **fields)  # type: ignore[arg-type]
