"""A verdict as a person reads it, and as `verdict.json` holds it."""

import contextlib
import os
import re
import signal
from typing import Any

from distops.core.spans import describe_ranks
from distops.launcher import tracebacks
from distops.launcher.verdict import Ending, Verdict

_MAX_MESSAGE_LINES = 6
_MAX_LINE_CHARS = 500
# Escape sequences in an error's text must not reach the terminal as commands.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def render(verdict: Verdict, *, cleanup: str, log: str) -> str:
    culprit = verdict.culprit
    where = f" at step {culprit.step:,}" if culprit.step else ""
    who = f"rank {culprit.rank} on {culprit.host} (pid {culprit.pid})"
    lines = [f"root cause: {who} {deed(culprit)}{where}"]
    lines += [f"  {line}" for line in _details(culprit)]
    if len(verdict.same_error) > 1:
        lines.append(f"{describe_ranks(verdict.same_error)} all failed this way.")
    for other in verdict.others[:2]:
        headline = f": {other.message.splitlines()[0]}" if other.message else "."
        lines.append(f"rank {other.rank} also {deed(other)}{headline}")
    if rest := [other.rank for other in verdict.others[2:]]:
        lines.append(f"{describe_ranks(rest)} failed too.")
    if verdict.lost_peer:
        whose = "its" if len(verdict.lost_peer) == 1 else "their"
        cleanup = f"{describe_ranks(verdict.lost_peer)} only lost {whose} peer. {cleanup}"
    return "\n".join(map(_printable, [*lines, cleanup, f"full log: {log}"]))


def as_json(verdict: Verdict) -> dict[str, Any]:
    culprit = verdict.culprit
    return {
        "kind": culprit.kind,
        "rank": culprit.rank,
        "host": culprit.host,
        "pid": culprit.pid,
        "step": culprit.step,
        "message": culprit.message or deed(culprit),
        "traceback": culprit.traceback,
        "signal": signal_name(culprit.code - 128) if culprit.kind in ("signal", "oom") else None,
        "exit_code": verdict.exit_code,
        "same_error": verdict.same_error,
        "lost_peer": verdict.lost_peer,
        "others": [
            {"rank": other.rank, "kind": other.kind, "message": other.message or deed(other)}
            for other in verdict.others
        ],
    }


def deed(ending: Ending) -> str:
    if ending.lost_peer:
        return "lost its connection to a peer, though no rank failed by itself"
    match ending.kind:
        case "exception":
            return "raised"
        case "teardown":
            return "called teardown"
        case "oom":
            return "was killed by the out-of-memory killer (SIGKILL)"
        case "signal":
            signum = ending.code - 128
            return f"died of {signal_name(signum)} ({signal.strsignal(signum)})"
        case "early_exit" if ending.is_certain:
            return "exited with code 0 while other ranks still needed it"
        case "early_exit":
            return "left the process group while other ranks still needed it"
    return f"exited with code {ending.code}"


def signal_name(signum: int) -> str:
    return next((known.name for known in signal.Signals if known == signum), f"signal {signum}")


def _details(culprit: Ending) -> list[str]:
    lines = tracebacks.key_frames(culprit.traceback)
    with contextlib.suppress(FileNotFoundError):  # The working directory has been removed.
        here = f'File "{os.getcwd()}{os.sep}'
        lines = [line.replace(here, 'File "') for line in lines]
    message = culprit.message.splitlines()
    if len(message) > _MAX_MESSAGE_LINES:
        # An error from a loader worker quotes its traceback, and so has its point at the end.
        message = [*message[:2], "...", *message[-3:]]
    lines += message
    if cause := tracebacks.first_cause(culprit.traceback):
        lines.append(f"which followed from {cause}")
    if culprit.kind == "oom":
        lines.append("Use less host memory (fewer loader workers, say), or ask for more.")
    return lines


def _printable(line: str) -> str:
    line = _CONTROL.sub(lambda found: repr(found[0])[1:-1], line)
    return line if len(line) <= _MAX_LINE_CHARS else f"{line[:_MAX_LINE_CHARS]} ..."
