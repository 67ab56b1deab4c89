"""From how an attempt ended to an exit code, last words, and whether to try again."""

import os
from collections import Counter
from typing import Any, NamedTuple

from distops.core.rundir import RunDir, shown
from distops.launcher import wording
from distops.launcher.attempt import Outcome, Stop
from distops.launcher.verdict import PREEMPTED_CODE, Hang, Verdict, error_key

_BUG_AFTER = 3
# Without step numbers, only errors that come this soon can be taken for being at one place.
_EARLY_S = 60.0


class Conclusion(NamedTuple):
    exit_code: int
    text: str
    verdict: dict[str, Any] | None  # The content of `verdict.json`.


def conclude(outcome: Outcome, run_dir: RunDir) -> Conclusion:
    cause, cleanup = outcome.cause, _describe_cleanup(outcome)
    if isinstance(cause, Verdict):
        text = wording.render(cause, cleanup=cleanup, log=shown(run_dir.log(cause.culprit.rank)))
        return Conclusion(cause.exit_code, text, wording.as_json(cause))
    if isinstance(cause, Hang):
        log = shown(run_dir.log(cause.stuck[0]) if cause.stuck else run_dir.logs)
        text = wording.render_hang(cause, cleanup=cleanup, log=log)
        return Conclusion(cause.exit_code, text, wording.hang_as_json(cause))
    if isinstance(cause, Stop):
        return _conclude_stop(cause, cleanup, run_dir)
    if outcome.survivors:
        return Conclusion(0, f"distops: {cleanup}", None)
    noun = "process" if outcome.leftovers == 1 else "processes"
    text = f"distops: ended {outcome.leftovers} {noun} that the ranks left behind."
    return Conclusion(0, text if outcome.leftovers else "", None)


def _conclude_stop(stop: Stop, cleanup: str, run_dir: RunDir) -> Conclusion:
    if stop.exit_code == PREEMPTED_CODE:
        saved = f"Step {stop.step:,} is saved" if stop.step else "The script has saved"
        text = f"preempted: {stop.reason}. {saved}; resume with --run-dir {shown(run_dir.path)}"
        return Conclusion(stop.exit_code, text, None)
    verdict = {"kind": "stopped", "rank": None, "host": os.uname().nodename, "step": stop.step}
    verdict |= {"message": stop.reason, "signal": wording.signal_name(stop.signal or 0)}
    text = f"stopped: {stop.reason}. {cleanup}"
    return Conclusion(stop.exit_code, text, {**verdict, "exit_code": stop.exit_code})


def _describe_cleanup(outcome: Outcome) -> str:
    if outcome.survivors:
        pids = ", ".join(map(str, outcome.survivors))
        return f"SIGKILL did not end pid {pids}: look for a stuck driver or file system."
    if outcome.processes == 1:
        return f"Its process ended in {outcome.ended_in_s:.1f} s."
    return f"All {outcome.processes} processes ended in {outcome.ended_in_s:.1f} s."


class Restarts:
    def __init__(self, limit: int) -> None:
        self.count, self._limit = 0, limit
        self._errors: Counter[object] = Counter()

    def decide(self, outcome: Outcome, lasted_s: float) -> tuple[bool, str]:
        """Whether to start again, and what to say about it."""
        cause = outcome.cause
        if not (self._limit and isinstance(cause, Verdict | Hang)) or outcome.was_told_to_stop:
            return False, ""
        if outcome.survivors:
            return False, "distops: not restarting beside a process that cannot be ended."
        culprit = cause.culprit
        # A SIGKILL or a lost connection comes from outside, however often.
        is_own = (
            culprit and not culprit.lost_peer and (culprit.kind, culprit.code) != ("signal", 137)
        )
        if culprit and is_own and (culprit.step or lasted_s < _EARLY_S):
            place = cause.views[culprit.rank].stack if isinstance(cause, Hang) else ()
            self._errors[key := (culprit.step, error_key(culprit), place)] += 1
            if self._errors[key] == _BUG_AFTER:
                where = f"at step {culprit.step:,}" if culprit.step else "at the start"
                return False, (
                    f"distops: the same error came {_BUG_AFTER} times {where}. That is a bug, "
                    "which a restart will not mend."
                )
        if self.count == self._limit:
            return False, f"distops: all {self._limit} restarts are used up."
        self.count += 1
        return True, f"distops: restarting, {self.count} of {self._limit}."
