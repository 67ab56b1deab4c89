"""One start of a job's ranks, from the first process to the last."""

import functools
import os
import signal
import time
from collections.abc import Sequence
from typing import NamedTuple

from distops.core.channel import Message
from distops.core.rundir import RunDir
from distops.launcher.console import STDERR, Console
from distops.launcher.job import Job
from distops.launcher.loop import Loop, reap
from distops.launcher.oom import OomWatch
from distops.launcher.output import RankOutput
from distops.launcher.patience import Patience
from distops.launcher.plan import RankPlan
from distops.launcher.rank import Rank
from distops.launcher.spawn import PIPE_BYTES, spawn
from distops.launcher.switchboard import Switchboard
from distops.launcher.verdict import Verdict, judge

_TICK_S = 0.25
_FAST_TICK_S = 0.02
# Helpers such as multiprocessing's resource tracker leave by themselves once the ranks have.
_LINGER_S = 0.2


class Outcome(NamedTuple):
    verdict: Verdict | None
    stop_signal: int | None  # What the launcher itself received.
    processes: int  # How many the job had when it began to end.
    leftovers: int  # How many of those outlived every rank.
    survivors: tuple[int, ...]  # The pids that even SIGKILL did not end.
    ended_in_s: float


class Attempt:
    def __init__(
        self, job: Job, run_dir: RunDir, number: int, loop: Loop, console: Console
    ) -> None:
        self._job, self._number, self._loop, self._console = job, number, loop, console
        self._ranks = [
            Rank(n, RankOutput(n, run_dir.log(n), console), run_dir.error_file(number, n))
            for n in range(job.ranks)
        ]
        self._pipes: dict[int, tuple[Rank, int]] = {}
        self._switchboard = Switchboard(loop, self._deliver)
        self._patience = Patience(self._ranks, job.grace_s)
        self._oom = OomWatch()
        self._has_processes = False
        self._ticked_at = time.monotonic()

    def start(self, plans: Sequence[RankPlan]) -> None:
        started = time.strftime("%Y-%m-%d %H:%M:%S %z")
        for rank, plan in zip(self._ranks, plans, strict=True):
            rank.pid, pipes = spawn(plan, self._switchboard.address)
            self._has_processes = True
            place = f"rank {rank.number} on {os.uname().nodename} (pid {rank.pid})"
            rank.output.write(f"=== attempt {self._number}: {place}, {started} ===\n".encode())
            for stream, pipe in pipes.items():
                self._pipes[pipe] = (rank, stream)
                self._loop.watch(pipe, functools.partial(self._read, pipe))

    def supervise(self) -> Outcome:
        """Returns once the job has no process left."""
        while not (self._patience.has_run_out(time.monotonic()) or self._is_over()):
            self._wait(_TICK_S if self._patience.failed_at is None else _FAST_TICK_S)
        began_ending = self._patience.failed_at or time.monotonic()
        has_failed = self._patience.failed_at is not None
        stop_signal = None if has_failed else self._take_stop_signal()
        if not has_failed and not stop_signal:
            self._wait_until_gone(time.monotonic() + _LINGER_S)

        leftovers_only = not any(rank.is_alive for rank in self._ranks)
        self._wait(0)
        for rank in self._ranks:
            rank.is_being_stopped = True
        verdict = self._judge() if has_failed else None
        if verdict or stop_signal:
            self._hear_farewells(
                verdict.exit_code if verdict else 128 + (stop_signal or 0), stop_signal
            )
        helpers, survivors = self._end_processes(stop_signal or signal.SIGTERM, has_failed)
        ended_in_s = time.monotonic() - began_ending
        self._close()
        return Outcome(
            verdict,
            stop_signal,
            len(self._ranks) + helpers,
            helpers if leftovers_only else 0,
            survivors,
            ended_in_s,
        )

    def _is_over(self) -> bool:
        is_told_to_stop = bool(self._loop.signals) or self._loop.is_orphaned
        return is_told_to_stop or not any(rank.is_alive for rank in self._ranks)

    def _take_stop_signal(self) -> int | None:
        if self._loop.is_orphaned:
            return signal.SIGKILL
        return self._loop.signals.pop(0) if self._loop.signals else None

    def _judge(self) -> Verdict:
        endings = [ending for rank in self._ranks if (ending := rank.ending())]
        return judge(endings, len(self._ranks), oom_struck=self._oom.has_struck())

    def _hear_farewells(self, code: int, signum: int | None) -> None:
        """Trackers get to write what they hold, and how the job ended."""
        self._switchboard.ask({"farewell": code, "signal": signum})
        deadline = time.monotonic() + self._job.grace_s
        while time.monotonic() < deadline and any(
            rank.owes_farewell and self._switchboard.has_probe(rank.number) for rank in self._ranks
        ):
            self._wait(_FAST_TICK_S)

    def _end_processes(self, signum: int, has_failed: bool) -> tuple[int, tuple[int, ...]]:
        """How many processes besides the ranks had to be ended, and the pids that could not be."""
        if not self._has_processes:
            return 0, ()
        import psutil  # A job that ends by itself is spared the time that this import takes.

        from distops.core.processes import KILL_WAIT_S, descendants, send_signal

        everyone = descendants(psutil.Process())
        helpers = {p.pid for p in everyone} - {rank.pid for rank in self._ranks if rank.is_alive}
        self._switchboard.ask({"stop": has_failed})
        send_signal(everyone, signal.SIGTERM if signum == signal.SIGKILL else signum)
        self._wait_until_gone(time.monotonic() + self._job.grace_s)

        give_up_at = time.monotonic() + KILL_WAIT_S
        while self._has_processes and time.monotonic() < give_up_at:
            send_signal(descendants(psutil.Process()), signal.SIGKILL)
            self._wait(_FAST_TICK_S)
        survivors = descendants(psutil.Process()) if self._has_processes else ()
        return len(helpers), tuple(sorted(process.pid for process in survivors))

    def _wait_until_gone(self, deadline: float) -> None:
        # A second Ctrl-C cuts the wait short. Other signals come twice by accident.
        while self._has_processes and signal.SIGINT not in self._loop.signals:
            if (left_s := deadline - time.monotonic()) <= 0:
                return
            self._wait(min(left_s, _TICK_S))

    def _wait(self, tick_s: float) -> None:
        self._loop.wait(max(0.0, self._ticked_at + tick_s - time.monotonic()))
        self._reap()
        if time.monotonic() >= self._ticked_at + tick_s:
            self._tick()
        self._console.refresh()

    def _tick(self) -> None:
        self._ticked_at = time.monotonic()
        self._oom.has_struck()
        for rank in self._ranks:
            rank.output.tick()
        is_failing = self._patience.failed_at is not None
        peer_left = not is_failing and any(rank.has_left for rank in self._ranks)
        self._switchboard.ask({"failing": is_failing, "peer_left": peer_left})

    def _reap(self) -> None:
        codes, self._has_processes = reap()
        for rank in self._ranks:
            if rank.is_alive and rank.pid in codes:
                self._switchboard.drain()
                for pipe in [pipe for pipe, (owner, _) in self._pipes.items() if owner is rank]:
                    self._read(pipe)
                rank.exited(codes[rank.pid])
                self._note_failure(rank)

    def _deliver(self, message: Message, fds: list[int]) -> None:
        rank = self._ranks[message["rank"]]
        rank.receive(message, fds)
        self._note_failure(rank)

    def _note_failure(self, rank: Rank) -> None:
        if (ending := rank.ending()) and ending.is_failure:
            for each in self._ranks:
                each.output.is_job_failing = True

    def _read(self, pipe: int) -> None:
        rank, stream = self._pipes[pipe]
        try:
            data = os.read(pipe, PIPE_BYTES)
        except BlockingIOError:
            return
        if not data:
            self._close_pipe(pipe)
            return
        if stream == STDERR:
            # A rank reports an exception before it prints it, and the console needs that order.
            self._switchboard.drain_rank(rank.number)
        rank.output.feed(stream, data)

    def _close_pipe(self, pipe: int) -> None:
        rank, stream = self._pipes.pop(pipe)
        rank.output.finish(stream)
        self._loop.forget(pipe)
        os.close(pipe)

    def _close(self) -> None:
        for pipe in list(self._pipes):
            self._read(pipe)
        for pipe in list(self._pipes):
            self._close_pipe(pipe)
        self._switchboard.close()
        for rank in self._ranks:
            rank.output.close()
            rank.close_step_counter()
