"""A run's checkpoints: the user's state, and beside it all that an exact resume needs."""

import threading
import time
from collections.abc import Mapping
from typing import Any

from distops.backends.protocol import Backend
from distops.checkpoint import nodes
from distops.checkpoint.catalog import Best, Catalog
from distops.checkpoint.containers import find_modules
from distops.checkpoint.manifest import RUN_KEY
from distops.checkpoint.nodes import PerRank
from distops.checkpoint.restorer import Restored, Wish, restore
from distops.checkpoint.saver import Saver
from distops.checkpoint.storage import open_storage
from distops.core.logs import get_logger
from distops.core.rundir import RunDir, StrPath
from distops.determinism import streams
from distops.run.data import Data
from distops.run.journal import record_event

_log = get_logger("distops")


class Persistence:
    def __init__(
        self,
        backend: Backend,
        run_dir: RunDir,
        location: StrPath | None,
        policy: tuple[int | None, Best | None],
        data: Data,
    ) -> None:
        self._backend, self._run_dir, self._data, self._best = backend, run_dir, data, policy[1]
        self._catalog = Catalog(open_storage(location or run_dir.checkpoints))
        self._saver = Saver(backend, self._catalog, *policy, self._on_commit)
        self.saved_step: int | None = None
        self._began = self._blocked_s = 0.0
        self._has_tried_restore = False

    def save(
        self, step: int, state: Any, metrics: Mapping[str, Any] | None, logged: threading.Event
    ) -> None:
        """`logged` is set once the metrics up to this step are on disk."""
        called = time.monotonic()
        self._saver.wait()
        if self.saved_step is None and not self._has_tried_restore and self._backend.rank == 0:
            self._warn_of_forgotten_restore(step)
        self._began, self._blocked_s = time.monotonic(), 0.0
        positions, sources = self._data.capture()
        place = {"seed": self._data.seed, "data_size": self._data.size, "loaders": positions}
        own = {"random": streams.capture(), "sources": sources}
        run = {"place": PerRank(place), "own": PerRank(own)}
        self._saver.save(step, state, metrics, run, after=logged)
        self.saved_step, self._blocked_s = step, time.monotonic() - called

    def note_foreign(self, step: int, folder: str, blocked_s: float) -> None:
        """Collective. Another library has saved this step, in its own format."""
        self._backend.barrier()
        self.saved_step = step
        record_event(
            self._run_dir, "saved", step=step, folder=folder, blocked_s=round(blocked_s, 4)
        )

    def wait(self) -> None:
        self._saver.wait()

    def release(self) -> None:
        self._saver.release()

    def restore(self, state: Any, step: int | str, strict: bool) -> Restored | None:
        self._has_tried_restore = True
        self._saver.wait()
        self._make_exact(state)
        wish = Wish(state, step, strict=strict, best=self._best, with_run=True)
        if (restored := restore(self._backend, self._catalog, wish)) is None:
            return None
        self.saved_step = restored.step
        if self._backend.rank == 0:
            _log.info("resuming after step %s, from %s", f"{restored.step:,}", restored.folder)
            record_event(self._run_dir, "restored", step=restored.step, folder=restored.folder)
        if restored.run is not None:
            self._resume(restored)
        elif self._backend.rank == 0:
            _log.warning(
                "that checkpoint is not a run's, so loaders and random streams start anew."
            )
        return restored

    def _warn_of_forgotten_restore(self, step: int) -> None:
        try:
            steps = [entry.step for entry in self._catalog.entries() if entry.state == "whole"]
        except OSError:
            return  # The save is about to report it, on every rank.
        if steps and steps[-1] >= step:
            _log.warning(
                "step %s replaces step %s as the latest in %s, for this run has started over: "
                "call `state = run.restore(state)` before the loop, or use another directory.",
                *(f"{step:,}", f"{steps[-1]:,}", self._catalog.storage.root),
            )

    def _resume(self, restored: Restored) -> None:
        firsts = nodes.decode(restored.manifest["per_rank"][f"{RUN_KEY}.place"]["0"])
        saved_size = restored.manifest["world_size"]
        if saved_size == self._backend.size:
            place, own = restored.run["place"].value, restored.run["own"].value
            self._data.resume(place["seed"], place["loaders"], own["sources"], place["data_size"])
            streams.resume(own["random"])
            return
        self._data.resume(firsts["seed"], firsts["loaders"], {}, None)
        if self._backend.rank == 0:
            _log.warning(
                "it was saved on %d ranks and goes on with %d: the state is equal, but the random "
                "streams are derived anew, so it is not bit for bit.",
                *(saved_size, self._backend.size),
            )

    def _make_exact(self, state: Any) -> None:
        if self._backend.name == "torch" and self._backend.size > 2:
            from distops.backends.ddp import settle_buckets

            if (reason := settle_buckets(find_modules(state))) and self._backend.rank == 0:
                _log.warning("a resume will not be bit for bit: %s.", reason)

    def _on_commit(self, step: int, folder: str) -> None:
        seconds = round(time.monotonic() - self._began, 3)
        times = {"seconds": seconds, "blocked_s": round(self._blocked_s, 4) or seconds}
        record_event(self._run_dir, "saved", step=step, folder=folder, **times)
