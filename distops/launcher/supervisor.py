"""Runs a job: claims its directory and port, starts the attempt, and gives the verdict."""

import contextlib
import functools
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distops.core import events
from distops.core.errors import DistopsError
from distops.core.record import write_record
from distops.core.rundir import FORMAT, RunDir, shown, write_json
from distops.launcher import prctl, wording
from distops.launcher.attempt import Attempt, Outcome
from distops.launcher.console import Console
from distops.launcher.guard import run_guarded
from distops.launcher.job import Job
from distops.launcher.loop import Loop
from distops.launcher.plan import make_plan
from distops.launcher.ports import Port
from distops.launcher.spawn import raise_file_limit
from distops.launcher.verdict import USAGE_CODE

_ABANDON_CONSOLE_S = 1.0


def launch(job: Job) -> int:
    """Run the job to its end, and return the exit code."""
    port = Port(job.master_addr, job.master_port)
    run_dir = RunDir.make(job.run_dir, job.program, claim=True)
    # nohup ignores SIGHUP in order that the job outlives the terminal.
    ignored = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
    signals = {int(signum) for signum in set(job.stop_signals) - ignored}
    supervise = functools.partial(_supervise, job, run_dir, port, signals)
    return run_guarded(supervise, signals, job.grace_s)


def _supervise(job: Job, run_dir: RunDir, port: Port, signals: set[int], lifeline: int) -> int:
    prctl.adopt_orphans()
    raise_file_limit()
    console = Console(job.console_ranks)
    loop = Loop(lifeline, signals)
    supervisor = _Supervisor(job, run_dir, loop, console)
    try:
        code = supervisor.run(port)
    except DistopsError as error:
        console.say(f"distops launch: {error}")
        code = USAGE_CODE  # The guard ends whatever had started.
    run_dir.release()
    console.close()
    # Like any program we wait for a pager, but not once we have been told to stop.
    patient_until = time.monotonic() + _ABANDON_CONSOLE_S
    while not console.wait(0.05):
        loop.wait(0)
        is_unwanted = supervisor.was_stopped or loop.signals or loop.is_orphaned
        if is_unwanted and time.monotonic() > patient_until:
            break
    return code


class _Supervisor:
    def __init__(self, job: Job, run_dir: RunDir, loop: Loop, console: Console) -> None:
        self._job, self._run_dir, self._loop, self._console = job, run_dir, loop, console
        self._attempt = events.next_attempt(run_dir)
        self.was_stopped = False

    def run(self, port: Port) -> int:
        job, run_dir = self._job, self._run_dir
        ranks = f"{job.ranks} rank{'s' * (job.ranks > 1)}"
        self._console.say(f"distops: starting {ranks}; logs in {shown(run_dir.logs)}")
        with self._recording():
            run_dir.errors.mkdir(exist_ok=True)
            self._record("attempt_started", ranks=job.ranks, pid=os.getppid())
        attempt = Attempt(job, run_dir, self._attempt, self._loop, self._console)
        attempt.start(make_plan(job, run_dir, os.environ, port=port.number, attempt=self._attempt))
        with self._recording():
            write_record(run_dir, sys.argv, backend=job.backend, size=job.ranks, nodes=1)
        outcome = attempt.supervise()
        self.was_stopped = outcome.stop_signal is not None
        code, text, verdict = self._conclude(outcome)
        with self._recording():
            if verdict is not None:
                self._write_verdict(verdict)
            self._record("attempt_ended", exit_code=code, verdict=verdict)
        if text:
            self._console.say(text)
        return code

    def _conclude(self, outcome: Outcome) -> tuple[int, str, dict[str, Any] | None]:
        """The exit code, the last words on the console, and the content of `verdict.json`."""
        cleanup = _describe_cleanup(outcome)
        if verdict := outcome.verdict:
            log = shown(self._run_dir.log(verdict.culprit.rank))
            text = wording.render(verdict, cleanup=cleanup, log=log)
            return verdict.exit_code, text, wording.as_json(verdict)
        if outcome.stop_signal:
            code, name = 128 + outcome.stop_signal, wording.signal_name(outcome.stop_signal)
            message = f"the launcher received {name}"
            fields = {"kind": "stopped", "rank": None, "host": os.uname().nodename}
            fields |= {"message": message, "signal": name}
            return code, f"stopped: {message}. {cleanup}", {**fields, "exit_code": code}
        if outcome.survivors:
            return 0, f"distops: {cleanup}", None
        if count := outcome.leftovers:
            noun = "process" if count == 1 else "processes"
            return 0, f"distops: ended {count} {noun} that the ranks left behind.", None
        return 0, "", None

    def _write_verdict(self, verdict: dict[str, Any]) -> None:
        stamp = {"format": FORMAT, "time": time.time(), "attempt": self._attempt}
        write_json(self._run_dir.verdict, {**stamp, **verdict})
        # Schedulers that wrap torchrun read its root cause from this file.
        if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
            extra = {
                "py_callstack": verdict.get("traceback", ""),
                "timestamp": str(int(time.time())),
            }
            error = {"message": verdict["message"], "errorCode": verdict["exit_code"]}
            write_json(Path(error_file), {"message": {**error, "extraInfo": extra}})

    def _record(self, event: str, **fields: Any) -> None:
        events.record(self._run_dir, "node-0000", event, attempt=self._attempt, **fields)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """A full disk costs the records, and neither the job nor the verdict."""
        try:
            yield
        except OSError as error:
            self._console.say(f"distops: cannot keep this run's records: {error}")


def _describe_cleanup(outcome: Outcome) -> str:
    if outcome.survivors:
        pids = ", ".join(map(str, outcome.survivors))
        return f"SIGKILL did not end pid {pids}: look for a stuck driver or file system."
    if outcome.processes == 1:
        return f"Its process ended in {outcome.ended_in_s:.1f} s."
    return f"All {outcome.processes} processes ended in {outcome.ended_in_s:.1f} s."
