"""The Run: one object for a training loop to talk to."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from distops.backends.protocol import Backend
from distops.core import probe
from distops.core.errors import DistopsError
from distops.core.ranks import World, world
from distops.core.rundir import RunDir
from distops.determinism.seeds import seed_everything


class Run:
    """Made by `distops.init`. A context manager."""

    def __init__(self, backend: Backend, device: Any, directory: RunDir, seed: int | None) -> None:
        self.world: World = world()
        self.device: Any = device
        self.dir: Path = directory.path
        self._backend, self._directory, self._seed = backend, directory, seed
        self._step = 0
        self._is_in_loop = self._is_closed = False

    @property
    def step(self) -> int:
        """Local. In the loop, the step under way, from 1; after it, the last one."""
        return self._step

    def steps(
        self, data: Iterable[Any] | None = None, *, until: int | None = None
    ) -> Iterator[Any]:
        """Collective. The training loop: yields batches, or step numbers without `data`."""
        if self._is_in_loop:
            raise DistopsError("run.steps() does not nest: loop over evaluation data directly.")
        self._is_in_loop = True
        try:
            batches = iter(itertools.count(self._step + 1) if data is None else data)
            for batch in itertools.islice(batches, None if until is None else until - self._step):
                if self._step == 0 and self._seed is not None:
                    seed_everything(self._seed, stream=self.world.rank)
                self._step += 1
                probe.report_step(self._step)
                yield batch
        finally:
            self._is_in_loop = False

    def close(self) -> None:
        """Collective. End the run."""
        if not self._is_closed:
            self._is_closed = True
            self._backend.barrier()
            self._backend.leave()
            self._directory.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self._directory.release()
