"""What a signal means for a job: save and stop, stop now, or nothing."""

import signal
import time

from distops.core.signals import PREEMPTIONS
from distops.launcher.console import Console
from distops.launcher.crew import Crew
from distops.launcher.job import PREEMPT_GRACE_S, Job
from distops.launcher.wording import signal_name

_LAUNCHER = "the launcher"


class Notice:
    def __init__(self, job: Job, crew: Crew, console: Console) -> None:
        self._job, self._crew, self._console = job, crew, console
        self.signal: int | None = None  # The first that told the job to stop.
        self.reason = ""
        self.is_passed_on = False  # To ranks that have no run, and so have had their grace.
        self.is_urgent = self._was_interrupted = False
        self._deadline = float("inf")

    def receive(self, signum: int, source: str = _LAUNCHER) -> None:
        can_save = any(rank.saves_on_signal for rank in self._crew.ranks)
        if self.signal is not None:
            self.is_urgent |= signum == signal.SIGINT and self._was_interrupted
            if self.is_urgent or signum not in PREEMPTIONS:
                self._deadline = 0
        elif signum == signal.SIGUSR1 and not can_save:
            self._crew.signal_ranks(signum)  # Whatever it means to the script.
        elif signum in PREEMPTIONS and can_save:
            self._begin(signum, source, self._job.preempt_grace_s or PREEMPT_GRACE_S)
            if source == _LAUNCHER:  # Else that rank tells the others.
                self._crew.switchboard.tell({"preempt": int(signum)})
            again = " Press Ctrl-C again to stop at once." * (signum == signal.SIGINT)
            self._console.say(f"distops: {self.reason}; saving and stopping.{again}")
        elif signum in PREEMPTIONS and self._job.preempt_grace_s:
            self._begin(signum, source, self._job.preempt_grace_s)
            self.is_passed_on = True
            for rank in self._crew.ranks:
                rank.is_being_stopped = True
            self._crew.signal_ranks(signum)
        else:
            self._begin(signum, source, 0)
        self._was_interrupted |= signum == signal.SIGINT and source == _LAUNCHER

    def stop_now(self, signum: int, reason: str) -> None:
        self.signal, self.reason, self._deadline = self.signal or signum, reason, 0

    def is_due(self) -> bool:
        """Whether the job has to be ended for it."""
        for rank in self._crew.ranks:
            if rank.stop_request and self.signal is None and rank.saves_on_signal:
                self.receive(rank.stop_request, f"rank {rank.number}")
        if 0 < self._deadline <= time.monotonic():
            self.reason += ", and the ranks had not stopped within --preempt-grace"
            self._deadline = 0
        return not self._deadline

    def _begin(self, signum: int, source: str, grace_s: float) -> None:
        self.signal, self.reason = signum, f"{source} received {signal_name(signum)}"
        self._deadline = time.monotonic() + grace_s if grace_s else 0
