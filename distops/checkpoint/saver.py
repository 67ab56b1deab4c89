"""The foreground half of a save: agree, copy, and hand over to the background."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from distops.backends.protocol import Backend
from distops.backends.single import SingleBackend
from distops.backends.sync import decide_on_main, gather_json
from distops.checkpoint import nodes
from distops.checkpoint.agreement import Agreement
from distops.checkpoint.catalog import UNFINISHED, Best, Catalog, best_rule
from distops.checkpoint.commit import Commit, Order
from distops.checkpoint.flatten import Flattened
from distops.checkpoint.manifest import RUN_KEY
from distops.checkpoint.plan import Plan
from distops.checkpoint.staging import StagedFile, stage
from distops.core import probe
from distops.core.collector import collector_paused
from distops.core.errors import DistopsError, positive
from distops.core.logs import get_logger
from distops.core.spans import describe_ranks
from distops.metrics.reducer import Reducer
from distops.metrics.window import Window

_SHARED_WAIT_S = 5.0  # For a network file system's caches.
_AFTER_FAILURE_S = 60.0


class Saver:
    def __init__(
        self,
        backend: Backend,
        catalog: Catalog,
        keep: int | None,
        best: Best | None,
        on_commit: Callable[[int, str], None] | None = None,
    ) -> None:
        """`on_commit` gets the step and the folder, on the main rank and in the background."""
        self._backend, self._catalog, self._on_commit = backend, catalog, on_commit
        self._keep, self._best = keep, best
        self._agreement = Agreement(backend)
        self._plan: Plan | None = None
        self._files: list[StagedFile] = []
        self._commit: Commit | None = None
        self._configs: dict[str, str | None] = {}
        self._token, self._saves = "", 0
        self._has_missed_best = False

    @collector_paused()
    def save(
        self,
        step: int,
        state: Any,
        metrics: Mapping[str, Any] | None = None,
        run: Any = None,
        *,
        after: threading.Event | None = None,
    ) -> None:
        """Collective. `run` is a run's own state. The commit waits for `after`."""
        self.wait()
        flat = Flattened(self._backend.rank)
        try:
            if isinstance(step, bool) or not hasattr(step, "__index__") or not 0 <= step < 2**63:
                raise DistopsError(f"step={step!r} will not do: give a whole number from 0.")
            trees = [flat.add(state, ""), flat.add(run, RUN_KEY)]
            own_metrics = _numbers(SingleBackend(), metrics)
        except DistopsError as error:
            self._agreement.refuse(error)
            raise
        plan, trees, all_metrics = self._agreement.reach(int(step), flat, trees, own_metrics)
        is_unanimous = all(each == all_metrics[0] for each in all_metrics)
        merged = own_metrics if is_unanimous else _numbers(self._backend, metrics)
        # Later folders are opened in the background. The first shows what is wrong with the place.
        opened = None if self._token else self._open_first_folder(int(step))
        self._saves += 1

        if plan is not self._plan:
            self._plan, self._files = None, []  # The old buffers go before the new ones come.
            self._plan, self._files = plan, stage(plan.pieces[self._backend.rank])
        for file in self._files:
            file.fill(flat)

        self._check_best(merged)
        manifest = {
            "step": int(step),
            "time": time.time(),
            "world_size": self._backend.size,
            "best": self._best,
            "metrics": merged,
            "configs": self._pretrained_configs(flat),
            "state": trees[0],
            "run": trees[1],
            "arrays": plan.arrays,
        }
        order = Order(
            opened,
            f"{self._token}{self._saves:x}",
            self._files,
            flat.own_trees,
            manifest,
            self._keep,
            after,
        )
        self._commit = Commit(self._backend, self._catalog, order, self._on_commit)
        self._commit.start()
        atexit.register(self._finish_at_exit)

    def wait(self) -> None:
        """Collective. Raises on every rank if the last save has failed on any."""
        if self._commit is None:
            return
        self._commit.finish()
        commit, self._commit = self._commit, None
        atexit.unregister(self._finish_at_exit)
        self._backend.barrier()  # Which outwaits a slow disk.
        if errors := [error for error in gather_json(self._backend, commit.error) if error]:
            raise DistopsError(
                f"step {commit.step} was not saved to "
                f"{self._catalog.storage.root} ({errors[0]}). The earlier checkpoints are whole; "
                "mend the storage and save again."
            )

    def release(self) -> None:
        """Give the staging memory back. A save under way keeps it for as long as it needs."""
        self._plan, self._files = None, []

    def _open_first_folder(self, step: int) -> tuple[str, int]:
        def begin() -> tuple[str, int, str]:
            token = os.urandom(8).hex()
            try:
                # A directory that has a best keeps it, even under a script that names none.
                self._best = self._best or best_rule(self._catalog.entries())
                return (*self._catalog.begin(step, f"{token}{self._saves + 1:x}"), token)
            except OSError as error:
                raise DistopsError(
                    f"cannot save to {self._catalog.storage.root} ({error}): mend it, or name "
                    "another directory."
                ) from error

        folder, sequence, token = decide_on_main(self._backend, begin)
        self._check_shared(folder, token)
        self._token = token
        return folder, sequence

    def _check_shared(self, folder: str, token: str) -> None:
        storage, deadline = self._catalog.storage, time.monotonic() + _SHARED_WAIT_S
        while not (sees_it := any(n.startswith(UNFINISHED + token) for n in storage.list(folder))):
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)
        views = gather_json(self._backend, sees_it)
        if blind := [rank for rank, sees in enumerate(views) if not sees]:
            raise DistopsError(
                f"the checkpoint directory {storage.root} is not shared: {describe_ranks(blind)} "
                "cannot see what rank 0 writes. Use a shared file system, s3:// or gs://."
            )

    def _check_best(self, metrics: Mapping[str, Any]) -> None:
        is_missing = self._best and metrics and self._best[0] not in metrics
        if self._best and is_missing and not self._has_missed_best and self._backend.rank == 0:
            self._has_missed_best = True
            get_logger("distops").warning(
                "the best checkpoint goes by %r, but this save has %s", self._best[0], list(metrics)
            )

    def _pretrained_configs(self, flat: Flattened) -> dict[str, str]:
        for key in flat.modules.keys() - self._configs.keys():
            self._configs[key] = flat.modules[key].pretrained_config()
        return {key: text for key in flat.modules if (text := self._configs[key])}

    def _finish_at_exit(self) -> None:
        if self._commit is not None:
            self._commit.finish(_AFTER_FAILURE_S if probe.exit_code() else None)


def check_policy(keep: int | None, best: Best | None) -> tuple[int | None, Best | None]:
    is_pair = isinstance(best, tuple | list) and len(best) == 2
    if best is not None and not (
        is_pair and isinstance(best[0], str) and best[1] in ("min", "max")
    ):
        raise DistopsError(f"best={best!r} will not do: give a pair such as ('eval/loss', 'min').")
    return None if keep is None else positive("keep", keep), best and list(best)


def _numbers(backend: Backend, metrics: Mapping[str, Any] | None) -> dict[str, nodes.Node]:
    window = Window()
    window.add(metrics or {})
    merged = Reducer(backend).merge(window.take()).values
    return {k: nodes.encode_scalar(v) for k, v in merged.items() if isinstance(v, int | float)}
