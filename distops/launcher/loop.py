"""The supervisor's one thread waits here: for descriptors, for signals and for children."""

import os
import selectors
import signal
from collections.abc import Callable, Collection


class Loop:
    def __init__(self, lifeline: int, signals: Collection[int]) -> None:
        self.signals: list[int] = []  # Received and not yet acted on.
        self.is_orphaned = False
        self._selector = selectors.DefaultSelector()
        self._lifeline = lifeline
        self._wakeups, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.watch(lifeline, self._lose_guard)
        self.watch(self._wakeups, self._take_signals)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for signum in (*signals, signal.SIGCHLD):
            signal.signal(signum, lambda *_: None)  # The number arrives through the pipe.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [*signals, signal.SIGCHLD])

    def watch(self, fd: int, on_readable: Callable[[], object]) -> None:
        self._selector.register(fd, selectors.EVENT_READ, on_readable)

    def forget(self, fd: int) -> None:
        self._selector.unregister(fd)

    def wait(self, timeout_s: float) -> None:
        for key, _ in self._selector.select(timeout_s):
            if (
                self._selector.get_map().get(key.fd) is key
            ):  # An earlier callback may have closed it.
                key.data()

    def _take_signals(self) -> None:
        self.signals += [
            signum for signum in os.read(self._wakeups, 512) if signum != signal.SIGCHLD
        ]

    def _lose_guard(self) -> None:
        self.is_orphaned = True
        self.forget(self._lifeline)


def reap() -> tuple[dict[int, int], bool]:
    """The return codes of the children that have died, by pid; and whether any child is left.

    The supervisor adopts orphans, so with no child left the job has no process left.
    """
    codes: dict[int, int] = {}
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return codes, False
        if not pid:
            return codes, True
        codes[pid] = os.waitstatus_to_exitcode(status)
