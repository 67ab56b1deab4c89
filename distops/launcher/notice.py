"""What a signal means for a job: save and stop, stop now, or nothing."""

import signal
import time

from distops.core.signals import PREEMPTIONS
from distops.launcher.console import Console
from distops.launcher.job import PREEMPT_GRACE_S, Job
from distops.launcher.node import LAUNCHER, Node
from distops.launcher.pulse import Pulse
from distops.launcher.wording import signal_name

REGROUP = 256  # Travels like a signal: torchrun wants the ranks gone, to start them anew.
_ECHO_S = 1.0  # A scheduler signals every node, and a script is to hear it once.


def describe_signal(signum: int, source: str = LAUNCHER) -> str:
    if signum == REGROUP:
        return "torchrun is regrouping the nodes"
    return f"{source} received {signal_name(signum)}"


class Notice:
    def __init__(self, job: Job, node: Node, console: Console) -> None:
        self._job, self._node, self._console = job, node, console
        self.signal: int | None = None  # The first that told the job to stop.
        self.stopped_by: int | None = None  # The same, or REGROUP if no real signal came.
        self.reason = ""
        self.is_passed_on = False  # To ranks that have no run, and so have had their grace.
        self.is_urgent = False
        self._interrupted: set[str] = set()
        self._passed_on = ("", 0.0)
        self._deadline = float("inf")

    def receive(self, received: int, source: str = LAUNCHER, *, is_known: bool = False) -> None:
        """With `is_known`, a rank has received it, and tells the others."""
        signum = int(signal.SIGTERM if received == REGROUP else received)
        can_save, reason = self._node.pulse().can_save, describe_signal(received, source)
        if self.signal is not None:
            self.is_urgent |= signum == signal.SIGINT and source in self._interrupted
            if self.is_urgent or signum not in PREEMPTIONS:
                self._deadline = 0
        elif signum == signal.SIGUSR1 and not can_save:
            self._pass_on(signum, source)  # Whatever it means to the script.
        elif signum in PREEMPTIONS and can_save:
            self._begin(signum, reason, self._job.preempt_grace_s or PREEMPT_GRACE_S)
            if not is_known:
                self._node.signal(signum, "preempt")
            again = " Press Ctrl-C again to stop at once." * (signum == signal.SIGINT)
            self._console.say(f"distops: {self.reason}; saving and stopping.{again}")
        elif signum in PREEMPTIONS and self._job.preempt_grace_s:
            self._begin(signum, reason, self._job.preempt_grace_s)
            self.is_passed_on = True
            self._node.signal(signum, "stop")
        else:
            self._begin(signum, reason, 0)
        if signum == signal.SIGINT and not is_known:
            self._interrupted.add(source)
        if self.signal is not None and self.stopped_by in (None, REGROUP):
            self.stopped_by = received

    def stop_now(self, signum: int, reason: str) -> None:
        self.signal, self.reason, self._deadline = self.signal or signum, reason, 0
        self.stopped_by = signum

    def is_due(self, pulse: Pulse) -> bool:
        """Whether the job has to be ended for it."""
        if pulse.stop_request and self.signal is None:
            rank, signum = pulse.stop_request
            self.receive(signum, f"rank {rank}", is_known=True)
        if 0 < self._deadline <= time.monotonic():
            self.reason += ", and the ranks had not stopped within --preempt-grace"
            self._deadline = 0
        return not self._deadline

    def _pass_on(self, signum: int, source: str) -> None:
        last_source, last_at = self._passed_on
        if source == last_source or time.monotonic() > last_at + _ECHO_S:
            self._passed_on = (source, time.monotonic())
            self._node.signal(signum, "pass")

    def _begin(self, signum: int, reason: str, grace_s: float) -> None:
        self.signal, self.reason = signum, reason
        self._deadline = time.monotonic() + grace_s if grace_s else 0
