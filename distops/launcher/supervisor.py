"""Runs a job: claims its directory and port, starts each attempt, and gives the verdicts."""

import contextlib
import functools
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distops.core import channel, events, prctl
from distops.core.errors import DistopsError
from distops.core.record import write_record
from distops.core.rundir import FORMAT, RunDir, shown, write_json
from distops.launcher.attempt import Attempt, Outcome
from distops.launcher.conclusion import Restarts, conclude
from distops.launcher.console import Console
from distops.launcher.crew import Crew
from distops.launcher.guard import run_guarded
from distops.launcher.job import Job
from distops.launcher.loop import Loop
from distops.launcher.output import RankOutput
from distops.launcher.plan import RankPlan, make_plan
from distops.launcher.ports import Port
from distops.launcher.rank import Rank
from distops.launcher.spawn import raise_file_limit
from distops.launcher.verdict import USAGE_CODE

if TYPE_CHECKING:
    from distops.launcher.preload import ForkServer

_ABANDON_CONSOLE_S = 1.0


def launch(job: Job) -> int:
    """Run the job to its end, and return the exit code."""
    address = channel.new_address()
    port = Port(job.master_addr, job.master_port)
    run_dir = RunDir.make(job.run_dir, job.program, claim=True, address=address)
    # nohup ignores SIGHUP in order that the job outlives the terminal.
    ignored = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
    signals = {int(signum) for signum in {*job.stop_signals, signal.SIGUSR1} - ignored}
    supervise = functools.partial(_supervise, job, run_dir, address, port, signals)
    return run_guarded(supervise, signals, job.grace_s)


def _supervise(
    job: Job, run_dir: RunDir, address: str, port: Port, signals: set[int], lifeline: int
) -> int:
    prctl.adopt_orphans()
    raise_file_limit()
    console = Console(job.console_ranks)
    loop = Loop(lifeline, signals)
    supervisor = _Supervisor(job, run_dir, address, loop, console)
    try:
        code = supervisor.run(port)
    except DistopsError as error:
        console.say(f"distops launch: {error}")
        code = USAGE_CODE  # The guard ends whatever had started.
    supervisor.close()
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
    def __init__(
        self, job: Job, run_dir: RunDir, address: str, loop: Loop, console: Console
    ) -> None:
        self._job, self._run_dir, self._loop, self._console = job, run_dir, loop, console
        self._address = address
        self._attempt = events.next_attempt(run_dir)
        self._restarts = Restarts(job.max_restarts)
        self._fork_server: ForkServer | None = None
        self.was_stopped = False

    def run(self, port: Port) -> int:
        job = self._job
        ranks = f"{job.ranks} rank{'s' * (job.ranks > 1)}"
        self._console.say(f"distops: starting {ranks}; logs in {shown(self._run_dir.logs)}")
        while True:
            started = time.monotonic()
            outcome = self._make_attempt(port.number)
            self.was_stopped = outcome.was_told_to_stop
            code, text, verdict = conclude(outcome, self._run_dir)
            with self._recording():
                if verdict is not None:
                    self._write_verdict(verdict)
                self._record("attempt_ended", exit_code=code, verdict=verdict)
            goes_on, decision = self._restarts.decide(outcome, time.monotonic() - started)
            # The output of a failed job ends with its verdict.
            for words in filter(None, (text, decision) if goes_on else (decision, text)):
                self._console.say(words)
            if not goes_on:
                return code
            self._attempt += 1
            if not job.master_port:  # Nothing of the last rendezvous may reach the next.
                last, port = port, Port(job.master_addr)
                last.release()

    def close(self) -> None:
        if self._fork_server is not None:
            self._fork_server.close()
            self._fork_server = None

    def _make_attempt(self, port: int) -> Outcome:
        job, run_dir, number, restarts = (
            self._job,
            self._run_dir,
            self._attempt,
            self._restarts.count,
        )
        with self._recording():
            run_dir.errors.mkdir(exist_ok=True)
            self._record("attempt_started", ranks=job.ranks, pid=os.getppid())
        plans = make_plan(job, run_dir, os.environ, port=port, attempt=number, restarts=restarts)
        self._preload(plans[0], is_first=not restarts)
        ranks = [
            Rank(n, RankOutput(n, run_dir.log(n), self._console), run_dir.error_file(number, n))
            for n in range(job.ranks)
        ]
        crew = Crew(ranks, self._address, self._loop, self._console, self._fork_server)
        crew.start(plans, number)
        if not restarts:
            with self._recording():
                write_record(run_dir, sys.argv, backend=job.backend, size=job.ranks, nodes=1)
        return Attempt(job, crew, self._loop, self._console).supervise()

    def _preload(self, plan: RankPlan, *, is_first: bool) -> None:
        has_died = self._fork_server is not None and not self._fork_server.is_alive
        if not (self._job.preload and (is_first or has_died)):
            return
        from distops.launcher.preload import ForkServer

        self.close()
        self._fork_server = ForkServer(plan, self._job.preload, self._loop, self._console)
        if problem := self._fork_server.wait_until_ready():
            self._console.say(f"distops: spawning the ranks instead of forking them: {problem}.")
            self.close()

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
