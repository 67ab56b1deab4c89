"""The Run: one object for a training loop to talk to."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from distops.backends.protocol import Backend
from distops.core import probe
from distops.core.errors import DistopsError
from distops.core.ranks import World, world
from distops.core.rundir import RunDir
from distops.determinism.seeds import seed_everything
from distops.metrics.model import count_parameters, describe_model
from distops.metrics.values import Max
from distops.run.meter import Meter


class Run:
    """Made by `distops.init`. A context manager."""

    def __init__(
        self, backend: Backend, device: Any, directory: RunDir, seed: int | None, meter: Meter
    ) -> None:
        self.world: World = world()
        self.device: Any = device
        self.dir: Path = directory.path
        self._backend, self._directory, self._seed = backend, directory, seed
        self._meter = meter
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
            self._meter.begin_loop(self._step, until)
            batches = iter(itertools.count(self._step + 1) if data is None else data)
            for batch in itertools.islice(
                batches, None if until is None else max(until - self._step, 0)
            ):
                if self._step == 0 and self._seed is not None:
                    seed_everything(self._seed, stream=self.world.rank)
                self._step += 1
                probe.report_step(self._step)
                self._meter.begin_step(self._step)
                yield batch
                self._meter.end_step(self._step)
            self._meter.flush(self._step)
        finally:
            self._is_in_loop = False
            self._meter.end_loop()

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Local. Merged over steps and ranks every `log_every` steps, and at the end.

        It takes the values as they are now, without waiting for the device.
        """
        if self._is_closed:
            raise DistopsError("this run is closed: log inside its `with` block.")
        self._meter.window.add(metrics, self._step)

    def log_model(self, model: Any) -> None:
        """Local. Write `model.txt`, and log the parameter counts."""
        total, trainable = count_parameters(model)
        self.log({"model/parameters": Max(total), "model/trainable": Max(trainable)})
        if self.world.is_main:
            self._directory.model.write_text(describe_model(model))

    def close(self) -> None:
        """Collective. Merge the last metrics, and end the run."""
        if not self._is_closed:
            try:
                self._backend.barrier()  # One rank may have had much more to do.
                self._meter.flush(self._step)
            except BaseException:
                self._abandon(1)
                raise
            self._abandon(0)
            self._backend.leave()

    def _abandon(self, exit_code: int) -> None:
        """Local."""
        self._is_closed = True
        self._meter.close(exit_code)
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
            self._abandon(probe.describe(error)["code"])
