"""When a job has failed, and how long to wait before its ranks are stopped. Pure."""

from distops.launcher.pulse import Pulse

# Ranks that share an error do not raise it at the same instant.
SHARED_ERROR_S = 0.2
# Victims often fail before the culprit has said anything.
FIND_CULPRIT_S = 1.0
# A rank has left, and the rest have done nothing but wait for this long.
DESERTED_S = 1.0


class Patience:
    def __init__(self) -> None:
        self.failed_at: float | None = None
        self._deserted_since: float | None = None

    def has_run_out(self, pulse: Pulse, now: float) -> bool:
        if pulse.failed_at is None:
            return self._is_deserted(pulse, now)
        self.failed_at = pulse.failed_at
        if (suspect := pulse.suspect) is None:
            return pulse.spoke == pulse.ranks or now >= self.failed_at + FIND_CULPRIT_S
        may_be_shared = suspect.may_be_shared and pulse.failed < pulse.ranks
        return suspect.is_through and (not may_be_shared or now >= suspect.at + SHARED_ERROR_S)

    def _is_deserted(self, pulse: Pulse, now: float) -> bool:
        """A rendezvous, and JAX's collectives, wait for a rank that has left without any error."""
        is_stuck = pulse.has_leaver and pulse.is_idle and pulse.awaits_peers
        self._deserted_since = (self._deserted_since or now) if is_stuck else None
        if self._deserted_since is None or now < self._deserted_since + DESERTED_S:
            return False
        self.failed_at = self._deserted_since
        return True
