"""When a job has failed, and how long to wait before its ranks are stopped."""

from collections.abc import Sequence

from distops.launcher.rank import Rank

# Ranks that share an error do not raise it at the same instant.
SHARED_ERROR_S = 0.2
# A failed rank's exit handlers get this long, since they may wait for ever for other ranks.
EXIT_HANDLERS_S = 0.5
# Victims often fail before the culprit has said anything.
FIND_CULPRIT_S = 1.0
# A rank has left, and the rest have done nothing but wait for this long.
DESERTED_S = 1.0


class Patience:
    def __init__(self, ranks: Sequence[Rank], grace_s: float) -> None:
        self._ranks, self._grace_s = ranks, grace_s
        self.failed_at: float | None = None
        self._deserted_since: float | None = None

    def has_run_out(self, now: float) -> bool:
        endings = [(rank, ending) for rank in self._ranks if (ending := rank.ending())]
        failures = [(rank, e) for rank, e in endings if e.is_failure and e.is_certain]
        if not failures:
            return self._is_deserted(now)
        self.failed_at = min(ending.at for _, ending in failures)
        culprits = [(rank, ending) for rank, ending in failures if ending.is_own_failure]
        if not culprits:
            everyone_spoke = sum(ending.is_certain for _, ending in endings) == len(self._ranks)
            return everyone_spoke or now >= self.failed_at + FIND_CULPRIT_S

        rank, ending = min(culprits, key=lambda pair: pair[1].at)
        if rank.hook_done_at is None:
            return now >= ending.at + self._grace_s
        if rank.is_alive and not rank.has_left and ending.kind != "teardown":
            return now >= rank.hook_done_at + EXIT_HANDLERS_S
        may_be_shared = ending.kind in ("exception", "exit") and len(failures) < len(self._ranks)
        return not may_be_shared or now >= ending.at + SHARED_ERROR_S

    def _is_deserted(self, now: float) -> bool:
        """A rendezvous, and JAX's collectives, wait for a rank that has left without any error."""
        alive = [rank for rank in self._ranks if rank.is_alive]
        is_stuck = (
            any(rank.has_left for rank in self._ranks)
            and all(rank.is_idle for rank in alive)
            and any(rank.status.get("waits_for_peers") and not rank.has_left for rank in alive)
        )
        self._deserted_since = (self._deserted_since or now) if is_stuck else None
        if self._deserted_since is None or now < self._deserted_since + DESERTED_S:
            return False
        self.failed_at = self._deserted_since
        return True
