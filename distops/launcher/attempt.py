"""One start of a job's ranks: watches them until something ends it, and says what did.

It talks to one `Node`, which on many machines is the `Fleet` of them all.
"""

import signal
import time
from typing import NamedTuple

from distops.core.durations import describe_duration
from distops.core.errors import HANG_CODE, PREEMPTED_CODE
from distops.launcher import stuck, wording
from distops.launcher.console import Console
from distops.launcher.crew import FAST_TICK_S, TICK_S
from distops.launcher.job import Job
from distops.launcher.loop import Loop
from distops.launcher.node import Cleanup, Mood, Node, Order
from distops.launcher.notice import Notice
from distops.launcher.patience import FIND_CULPRIT_S, Patience
from distops.launcher.pulse import Pulse
from distops.launcher.verdict import Ending, Hang, Loss, Verdict, judge

_STARTUP_S = 1800.0


class Stop(NamedTuple):
    """The job was told to stop."""

    exit_code: int
    signal: int | None
    reason: str
    step: int | None


class Outcome(NamedTuple):
    cause: Verdict | Hang | Loss | Stop | None  # None where every rank finished.
    stopped_by: int | None  # The signal that told it to stop, whatever ended it.
    loss: Loss | None
    cleanup: Cleanup
    ended_in_s: float


class Attempt:
    def __init__(self, job: Job, node: Node, loop: Loop, console: Console) -> None:
        self._job, self._node, self._loop, self._console = job, node, loop, console
        self._patience = Patience()
        self._notice = Notice(job, node, console)
        self._warned_at = float("-inf")

    def supervise(self) -> Outcome:
        """Returns once the job has no process left."""
        node, notice = self._node, self._notice
        hang = self._watch()
        began_ending = self._patience.failed_at or time.monotonic()
        pulse = node.pulse()
        endings = node.testify()
        failure = self._find_failure(endings, pulse.ranks) or hang

        is_plain = failure or notice.signal in (None, signal.SIGKILL)
        signum = int(signal.SIGTERM if is_plain else notice.signal or 0)
        grace_s = 0 if notice.is_urgent or notice.is_passed_on else self._job.grace_s
        cleanup = node.end(Order(signum, grace_s, failure and failure.exit_code))
        ended_in_s = time.monotonic() - began_ending
        cause = failure or self._find_stop(endings, pulse, cleanup)
        self._take_orders()  # One that came meanwhile still rules out a restart.
        if isinstance(cause, Verdict) and self._was_sent_to_all(cause.culprit):
            cause = Stop(cause.exit_code, notice.signal, notice.reason, cleanup.step or None)
        node.close()
        return Outcome(cause, notice.stopped_by, node.loss, cleanup, ended_in_s)

    def _watch(self) -> Hang | None:
        """Until the job has failed, hung, finished, or has to stop."""
        node, patience = self._node, self._patience
        while not node.loss and not patience.has_run_out(pulse := node.pulse(), time.monotonic()):
            node.set_mood(Mood(patience.failed_at is not None, pulse.has_leaver))
            self._take_orders()
            if self._notice.is_due(pulse) or not pulse.alive:
                break
            is_calm = patience.failed_at is None and self._notice.signal is None
            if is_calm and (hang := self._look_for_a_hang(pulse)):
                return hang
            node.wait(TICK_S if patience.failed_at is None else FAST_TICK_S)
        return None

    def _take_orders(self) -> None:
        for signum, source in self._node.take_signals():
            self._notice.receive(signum, source)
        if self._loop.abandoned and not self._node.loss:
            self._notice.stop_now(signal.SIGKILL, self._loop.abandoned)
        for request, reply in self._node.take_requests():
            if request["type"] == "stacks":
                reply({"text": wording.render_stacks(self._examine())})
                continue
            if request.get("now"):
                self._notice.stop_now(signal.SIGTERM, "`distops stop --now` ended the job")
            else:
                self._notice.receive(signal.SIGTERM)
            reply({"text": "stopping"})

    def _look_for_a_hang(self, pulse: Pulse) -> Hang | None:
        timeout_s, warning_s = self._job.hang_timeout_s, self._job.hang_warning_s
        if self._has_stalled(pulse, timeout_s):
            hang = self._examine()
            # That brought news from every node. One that is silent has --node-timeout.
            is_heard = all(view.state != "unheard" for view in hang.views)
            return hang if is_heard and self._has_stalled(self._node.pulse(), timeout_s) else None
        if pulse.progressed_at > self._warned_at and self._has_stalled(pulse, warning_s):
            self._warned_at = time.monotonic()
            outlook = (
                f"It ends at {describe_duration(timeout_s)}." if timeout_s else "Nothing is killed."
            )
            self._console.say(f"distops: {wording.render_stall(self._examine())}\n{outlook}")
        return None

    def _has_stalled(self, pulse: Pulse, limit_s: float | None) -> bool:
        if limit_s is not None and pulse.may_be_slow:
            limit_s = self._job.startup_timeout_s or max(limit_s, _STARTUP_S)
        return limit_s is not None and time.monotonic() - pulse.progressed_at >= limit_s

    def _examine(self) -> Hang:
        views = self._node.examine()
        quiet_s = time.monotonic() - self._node.pulse().progressed_at
        limits = (stuck.SUSPECT_S, self._job.hang_timeout_s, self._job.hang_warning_s)
        culprits = stuck.find_stuck(views) if quiet_s >= min(filter(None, limits)) else []
        if len(culprits) != 1:
            return Hang(views, culprits, None, quiet_s)
        view = views[culprits[0]]
        culprit = Ending(
            view.rank, "hang", HANG_CODE, 0, host=view.host, pid=view.pid, step=view.step
        )
        return Hang(views, culprits, culprit, quiet_s)

    def _find_failure(self, endings: list[Ending], size: int) -> Verdict | Loss | None:
        has_failed = self._patience.failed_at is not None and bool(endings)
        verdict, loss = judge(endings, size) if has_failed else None, self._node.loss
        if verdict is None or loss is None:
            return verdict or loss
        # A lost node makes ranks fail in more ways than can be told from their errors.
        came_first = (
            verdict.culprit.is_own_failure and verdict.culprit.at < loss.at - FIND_CULPRIT_S
        )
        return verdict if came_first else loss

    def _was_sent_to_all(self, culprit: Ending) -> bool:
        """Slurm signals every process, and a rank may die of it before any launcher has it."""
        return culprit.kind == "signal" and culprit.code - 128 == self._notice.signal

    def _find_stop(self, endings: list[Ending], pulse: Pulse, cleanup: Cleanup) -> Stop | None:
        notice, step = self._notice, cleanup.step or None
        is_preempted = sum(ending.kind == "preempted" for ending in endings) == pulse.ranks
        if is_preempted or (notice.signal and cleanup.have_all_saved):
            return Stop(
                PREEMPTED_CODE, notice.signal, notice.reason or "the script asked for it", step
            )
        if unsaved := next((ending for ending in endings if ending.kind == "stopped"), None):
            return Stop(
                unsaved.code, unsaved.code - 128, f"{notice.reason}, and nothing was saved", step
            )
        if notice.signal is None or not (pulse.alive or notice.is_passed_on):
            return None
        return Stop(128 + notice.signal, notice.signal, notice.reason, step)
