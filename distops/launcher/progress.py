"""Whether a job is getting anywhere: a step, or a collective."""

from collections.abc import Sequence

from distops.launcher.job import Job
from distops.launcher.rank import Rank

_STARTUP_S = 1800.0
_SUSPENDED_S = 2.0  # Updates come four times a second, unless the supervisor itself is stopped.


class Progress:
    def __init__(self, job: Job, ranks: Sequence[Rank], now: float) -> None:
        self._job, self._ranks = job, ranks
        self.last_at = self._updated_at = now
        self._marks: object = None
        self._jax_calls: dict[int, int] = {}
        self._has_started = self._is_slow_work = False

    def update(self, now: float) -> None:
        self.last_at += self._suspended_s(now)
        self._updated_at = now
        alive = [rank for rank in self._ranks if not rank.has_left]
        was_slow_work = self._is_slow_work
        is_busy = any(rank.status.get("is_slow_work") for rank in alive)
        is_any_stopped = any(rank.silence(now) == "stopped" for rank in alive)
        self._is_slow_work = (is_busy and not is_any_stopped) or all(r.has_finished for r in alive)
        marks = [
            (
                rank.step,
                {name: n for name, n in rank.counts.items() if name != "jax"},
                rank.has_finished,
            )
            for rank in self._ranks
        ]
        # JAX only shows calls, which one rank can make alone for ever.
        calls = {rank.number: rank.counts.get("jax", 0) for rank in alive}
        have_all_called = all(n != self._jax_calls.get(number, 0) for number, n in calls.items())
        # Where no collective can show, as in a single process, it is enough that the job talks.
        shows_more = len(self._ranks) > 1 and any(
            rank.has_run or len(rank.counts) > 1 for rank in self._ranks
        )
        signs = (marks, 0 if shows_more else sum(rank.output.bytes_read for rank in self._ranks))
        if signs != self._marks or have_all_called or was_slow_work > self._is_slow_work:
            self.last_at, self._marks, self._jax_calls = now, signs, calls
        if any(rank.has_run for rank in self._ranks):
            self._has_started = any(rank.step != rank.first_step for rank in self._ranks)
        else:
            self._has_started |= all(any(rank.counts.values()) for rank in alive)

    def has_stalled(self, now: float, limit_s: float | None) -> bool:
        if limit_s is None:
            return False
        if self._is_slow_work or not self._has_started:
            limit_s = self._job.startup_timeout_s or max(limit_s, _STARTUP_S)
        return now - self._suspended_s(now) - self.last_at >= limit_s

    def _suspended_s(self, now: float) -> float:
        """A job that a scheduler has suspended was not stuck meanwhile."""
        return gap_s if (gap_s := now - self._updated_at) > _SUSPENDED_S else 0.0
