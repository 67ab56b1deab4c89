"""One start of a job's ranks: watches them until something ends it, and says what did."""

import signal
import time
from typing import NamedTuple

from distops.core.durations import describe_duration
from distops.launcher import stuck, wording
from distops.launcher.console import Console
from distops.launcher.crew import FAST_TICK_S, TICK_S, Crew
from distops.launcher.job import Job
from distops.launcher.loop import Loop
from distops.launcher.notice import Notice
from distops.launcher.oom import OomWatch
from distops.launcher.patience import Patience
from distops.launcher.progress import Progress
from distops.launcher.verdict import HANG_CODE, PREEMPTED_CODE, Hang, Verdict, judge

# Helpers such as multiprocessing's resource tracker leave by themselves once the ranks have.
_LINGER_S = 0.2
_DUMP_WAIT_S = 0.5


class Stop(NamedTuple):
    """The job was told to stop."""

    exit_code: int
    signal: int | None
    reason: str
    step: int | None


class Outcome(NamedTuple):
    cause: Verdict | Hang | Stop | None  # None where every rank finished.
    was_told_to_stop: bool
    processes: int  # How many the job had when it began to end.
    leftovers: int  # How many of those outlived every rank.
    survivors: tuple[int, ...]  # The pids that even SIGKILL did not end.
    ended_in_s: float


class Attempt:
    def __init__(self, job: Job, crew: Crew, loop: Loop, console: Console) -> None:
        self._job, self._crew, self._loop, self._console = job, crew, loop, console
        self._ranks = crew.ranks
        self._patience = Patience(self._ranks, job.grace_s)
        self._notice = Notice(job, crew, console)
        self._progress = Progress(job, self._ranks, time.monotonic())
        self._oom = OomWatch()
        self._warned_of: float | None = None
        crew.on_tick = self._on_tick

    def supervise(self) -> Outcome:
        """Returns once the job has no process left."""
        crew, notice = self._crew, self._notice
        hang = self._watch()
        began_ending = self._patience.failed_at or time.monotonic()
        leftovers_only = not any(rank.is_alive for rank in self._ranks)
        crew.wait(0)
        for rank in self._ranks:
            rank.is_being_stopped = True
        failure = self._judge() if self._patience.failed_at is not None else hang

        signum = (
            signal.SIGTERM if failure or notice.signal in (None, signal.SIGKILL) else notice.signal
        )
        grace_s = 0 if notice.is_urgent or notice.is_passed_on else self._job.grace_s
        if not leftovers_only:
            self._hear_farewells(failure.exit_code if failure else 128 + signum, failure, grace_s)
        elif not failure:
            crew.wait_until(lambda: not crew.has_processes, _LINGER_S)
        signum = signal.SIGTERM if leftovers_only or signum == signal.SIGUSR1 else signum
        helpers, survivors = crew.end(signum, grace_s, has_failed=failure is not None)
        ended_in_s = time.monotonic() - began_ending
        cause = failure or self._stop(has_ended_by_itself=leftovers_only)
        self._take_orders()  # One that came meanwhile still rules out a restart.
        crew.close()
        return Outcome(
            cause,
            notice.signal is not None,
            len(self._ranks) + helpers,
            helpers if leftovers_only else 0,
            survivors,
            ended_in_s,
        )

    def _watch(self) -> Hang | None:
        """Until the job has failed, hung, finished, or has to stop."""
        while not self._patience.has_run_out(now := time.monotonic()):
            self._take_orders()
            if self._notice.is_due() or not any(rank.is_alive for rank in self._ranks):
                break
            if self._patience.failed_at is None and self._notice.signal is None:
                if self._progress.has_stalled(now, self._job.hang_timeout_s):
                    return self._examine()
                self._warn_of_a_stall(now)
            self._crew.wait(TICK_S if self._patience.failed_at is None else FAST_TICK_S)
        return None

    def _on_tick(self) -> None:
        self._oom.has_struck()
        self._progress.update(time.monotonic())
        is_failing = self._patience.failed_at is not None
        peer_left = not is_failing and any(rank.has_left for rank in self._ranks)
        is_quiet = time.monotonic() - self._progress.last_at > TICK_S
        self._crew.switchboard.poll({"failing": is_failing, "closely": peer_left or is_quiet})

    def _take_orders(self) -> None:
        while self._loop.signals:
            self._notice.receive(self._loop.signals.pop(0))
        if self._loop.is_orphaned:
            self._notice.stop_now(signal.SIGKILL, "the launcher received SIGKILL")
        while self._crew.requests:
            request, reply = self._crew.requests.pop(0)
            if request["type"] == "stacks":
                reply({"text": wording.render_stacks(self._examine())})
                continue
            if request.get("now"):
                self._notice.stop_now(signal.SIGTERM, "`distops stop --now` ended the job")
            else:
                self._notice.receive(signal.SIGTERM)
            reply({"text": "stopping"})

    def _warn_of_a_stall(self, now: float) -> None:
        is_new = self._warned_of != self._progress.last_at
        if is_new and self._progress.has_stalled(now, self._job.hang_warning_s):
            self._warned_of = self._progress.last_at
            timeout_s = self._job.hang_timeout_s
            outlook = (
                f"It ends at {describe_duration(timeout_s)}." if timeout_s else "Nothing is killed."
            )
            self._console.say(f"distops: {wording.render_stall(self._examine())}\n{outlook}")

    def _examine(self) -> Hang:
        dumping = [rank for rank in self._ranks if rank.ask_for_dump(time.monotonic())]
        self._crew.wait_until(lambda: all(rank.has_dumped() for rank in dumping), _DUMP_WAIT_S)
        now = time.monotonic()
        views, quiet_s = [rank.view(now) for rank in self._ranks], now - self._progress.last_at
        limits = (stuck.SUSPECT_S, self._job.hang_timeout_s, self._job.hang_warning_s)
        culprits = stuck.find_stuck(views) if quiet_s >= min(filter(None, limits)) else []
        if len(culprits) != 1:
            return Hang(views, culprits, None, quiet_s)
        return Hang(
            views,
            culprits,
            self._ranks[culprits[0]].make_ending(kind="hang", code=HANG_CODE),
            quiet_s,
        )

    def _judge(self) -> Verdict:
        endings = [ending for rank in self._ranks if (ending := rank.ending())]
        return judge(endings, len(self._ranks), oom_struck=self._oom.has_struck())

    def _stop(self, *, has_ended_by_itself: bool) -> Stop | None:
        notice, endings = self._notice, [rank.ending() for rank in self._ranks]
        step = max((rank.step or 0 for rank in self._ranks), default=0) or None
        is_preempted = all(ending and ending.kind == "preempted" for ending in endings)
        have_all_saved = notice.signal and {r.returncode for r in self._ranks} == {PREEMPTED_CODE}
        if is_preempted or have_all_saved:
            return Stop(
                PREEMPTED_CODE, notice.signal, notice.reason or "the script asked for it", step
            )
        unsaved = next((ending for ending in endings if ending and ending.kind == "stopped"), None)
        if unsaved:
            return Stop(
                unsaved.code, unsaved.code - 128, f"{notice.reason}, and nothing was saved", step
            )
        has_finished = has_ended_by_itself and not notice.is_passed_on
        if notice.signal is None or has_finished:
            return None
        return Stop(128 + notice.signal, notice.signal, notice.reason, step)

    def _hear_farewells(self, code: int, failure: Verdict | Hang | None, grace_s: float) -> None:
        """Trackers get to write what they hold, and how the job ended."""
        self._crew.switchboard.tell({"farewell": code, "signal": None if failure else code - 128})
        self._crew.wait_until(lambda: not any(r.owes_farewell for r in self._ranks), grace_s)
