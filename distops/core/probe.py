"""The part of distops inside each rank: it tells the supervisor how the rank is doing.

It answers from a thread of its own, because no Python code runs on the main thread while that
waits in a collective. Without a supervisor every function here does nothing.
"""

import _thread
import mmap
import os
import signal
import sys
import threading
import time
import traceback
from types import TracebackType

from distops.core import channel, frameworks
from distops.core.channel import Message

_MAX_TRACEBACK_CHARS = 24_000
_MAX_MESSAGE_CHARS = 4_000


class _Probe:
    def __init__(self, address: str) -> None:
        self._link = channel.connect(address)
        self._rank = int(os.environ["RANK"])
        self._step: memoryview | None = None
        self._has_joined = False
        self.is_watching = False

    def send(self, kind: str, fields: Message, fds: tuple[int, ...] = ()) -> bool:
        try:
            channel.send(self._link, {"type": kind, "rank": self._rank, **fields}, fds)
        except OSError:
            return False
        return True

    def set_step(self, step: int) -> None:
        # Shared memory costs a step nothing, and can still be read after a SIGKILL.
        if self._step is None:
            fd = os.memfd_create("distops-step")
            os.ftruncate(fd, 8)
            self._step = memoryview(mmap.mmap(fd, 8)).cast("q")
            self.send("step_counter", {}, (fd,))
            os.close(fd)
        self._step[0] = step

    def watch(self) -> None:
        self.is_watching = True
        self.send("hello", {})
        # The thread inherits the mask, so signals keep going where the script expects them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._answer, ())  # Unlisted in `threading.enumerate`.
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def close(self) -> None:
        self._link.close()

    def _answer(self) -> None:
        try:
            while (question := channel.receive(self._link)[0]) is not None:
                self.send("status", self._status(question))
        except OSError:
            return  # The script closed our socket. Its exit code and its log still speak for it.

    def _status(self, question: Message) -> Message:
        main = threading.main_thread().ident or 0
        frame = sys._current_frames().get(main)
        is_joined = frameworks.joined_as() is not None
        self._has_joined |= is_joined
        status: Message = {
            "cpu_s": time.process_time(),
            "is_leaving": frameworks.is_leaving(frame),
            "left_group": self._has_joined and not is_joined,
            "swallows_sigterm": frameworks.swallows_sigterm(),
        }
        if question.get("peer_left"):
            status["waits_for_peers"] = frameworks.waits_for_peers(frame)
        if question.get("failing") and (error := _exception_in_flight(main)) is not None:
            status["unwinding"] = describe(error)
        return status


_probe: _Probe | None = None


def attach(*, hook_exceptions: bool = True) -> None:
    """Make this process the one that speaks for its rank. Later calls do nothing."""
    probe = _connected()
    if probe is None or probe.is_watching:
        return
    probe.watch()
    if hook_exceptions:
        previous = sys.excepthook

        def hook(kind: type[BaseException], error: BaseException, tb: TracebackType | None) -> None:
            if _probe is probe:
                report("ending", describe(error))
            previous(kind, error, tb)
            if _probe is probe:
                report("hook_done", {})

        sys.excepthook = hook


def report(kind: str, fields: Message) -> bool:
    """Tell the supervisor. False where there is none to tell."""
    probe = _connected()
    return probe is not None and probe.send(kind, fields)


def report_step(step: int) -> None:
    if _probe is not None:
        _probe.set_step(step)


def describe(error: BaseException) -> Message:
    """How an exception ends a rank, in the fields that a verdict needs."""
    chain = _chain(error)
    lost_peer = any(frameworks.LOST_PEER.search(_summary(link)) for link in chain)
    if isinstance(error, SystemExit):
        is_number = error.code is None or isinstance(error.code, int)
        fields = {
            "kind": "exit",
            "code": int(error.code or 0) % 256 if is_number else 1,
            "message": "" if is_number else _clip(str(error.code), _MAX_MESSAGE_CHARS),
        }
        if len(chain) > 1 and fields["code"]:  # `except Exception: sys.exit(1)`
            fields["traceback"] = _traceback(chain[1])
            fields["message"] = fields["message"] or _summary(chain[1])
        return {**fields, "lost_peer": lost_peer}
    return {
        "kind": "exception",
        "code": 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1,
        "message": _summary(error),
        "traceback": _traceback(error),
        "lost_peer": lost_peer,
    }


def _connected() -> _Probe | None:
    global _probe
    if _probe is None and (address := os.environ.get(channel.ADDRESS_VARIABLE)):
        try:
            _probe = _Probe(address)
        except OSError as error:
            print(f"distops: cannot reach this job's supervisor: {error}", file=sys.stderr)
            del os.environ[channel.ADDRESS_VARIABLE]
    return _probe


def _forget_after_fork() -> None:
    global _probe
    if _probe is not None:
        _probe.close()
        _probe = None


os.register_at_fork(after_in_child=_forget_after_fork)


def _exception_in_flight(thread: int) -> BaseException | None:
    """What a thread's `finally` or `except` block is running for."""
    found: object = sys._current_exceptions().get(thread)
    error = found[1] if isinstance(found, tuple) else found  # A tuple before Python 3.12.
    return error if isinstance(error, BaseException) else None


def _chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and not any(error is seen for seen in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _summary(error: BaseException) -> str:
    return _clip("".join(traceback.format_exception_only(error)).rstrip(), _MAX_MESSAGE_CHARS)


def _traceback(error: BaseException) -> str:
    return _clip("".join(traceback.format_exception(error)), _MAX_TRACEBACK_CHARS)


def _clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
