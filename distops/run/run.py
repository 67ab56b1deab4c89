"""The Run: one object for a training loop to talk to. It joins the parts, and decides nothing."""

import atexit
import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self

from distops.backends.protocol import Backend
from distops.core import probe
from distops.core.errors import DistopsError, Preempted, Stopped, positive
from distops.core.extras import check_installed
from distops.core.logs import get_logger
from distops.core.ranks import World, world
from distops.core.rundir import RunDir
from distops.determinism import streams
from distops.determinism.loader import Loader
from distops.metrics.model import count_parameters, describe_model
from distops.metrics.values import Max
from distops.run.cadence import Cadence
from distops.run.data import Data
from distops.run.feed import Feed
from distops.run.journal import record_end
from distops.run.meter import Meter
from distops.run.persistence import Persistence


class Parts(NamedTuple):
    backend: Backend
    directory: RunDir
    data: Data
    meter: Meter
    cadence: Cadence
    persistence: Persistence


class Run:
    """Made by `distops.init`. A context manager."""

    def __init__(self, parts: Parts, device: Any, *, is_seeded: bool) -> None:
        self.world: World = world()
        self.device: Any = device
        self.dir: Path = parts.directory.path
        (
            self._backend,
            self._directory,
            self._data,
            self._meter,
            self._cadence,
            self._persistence,
        ) = parts
        self._is_seeded = is_seeded
        self._step = 0
        self._should_save = self._is_step_open = self._is_resumed = False
        self._is_in_loop = self._is_closed = False
        atexit.register(self._record_crash)

    @property
    def step(self) -> int:
        """Local. In the loop, the step under way, from 1; outside it, the last one."""
        return self._step

    @property
    def should_save(self) -> bool:
        """Local. True on every rank at `save_every`, at the last step, and when told to stop."""
        self._cadence.is_heeded = True
        return self._should_save

    def key(self) -> Any:
        """Local. This step's JAX key, the same on every rank."""
        check_installed("jax", "run.key()")
        import jax

        # `jax.random.key` drops the upper half of a seed unless 64 bits are switched on.
        high, low = divmod(streams.derive(self._data.seed, "key", self._step), 2**32)
        return jax.random.fold_in(jax.random.key(low), high)

    def set_data_parallel(self, rank: int, size: int) -> None:
        """Local. Ranks of one number share batches and random streams, and count once in sums."""
        if self._data.loaders:
            raise DistopsError("call set_data_parallel before the first run.loader().")
        if not 0 <= rank < size <= self.world.size:
            raise DistopsError(
                f"set_data_parallel({rank}, {size}) does not fit {self.world.size} ranks: give a "
                "rank from 0, below a size that is at most the world's."
            )
        self._data.rank, self._data.size = int(rank), int(size)
        self._meter.count_once_for(int(rank) if size < self.world.size else None)

    def loader(
        self,
        dataset: Any,
        *,
        batch_size: int,
        shuffle: bool = False,
        remainder: str = "drop",
        name: str = "train",
        sharding: Any = None,
        **options: Any,
    ) -> Loader:
        """Local. This rank's batches, of `batch_size` each, with a position that is saved by name.

        `remainder` is "drop", "pad" or "uneven". With `sharding`, batches are global JAX arrays.
        Other options, such as `num_workers` and `collate_fn`, are those of torch's `DataLoader`.
        """
        return self._data.make_loader(
            dataset, name, batch_size, shuffle, remainder, sharding, options
        )

    def steps(
        self,
        data: Iterable[Any] | None = None,
        *,
        until: int | None = None,
        epochs: int | None = None,
        accumulate: int | None = None,
    ) -> Iterator[Any]:
        """Collective. The loop: yields batches, lists of them with `accumulate`, or step numbers.

        It ends after step `until` or epoch `epochs`, both counted from the start of the run; with
        neither, at the end of the epoch.
        """
        if self._is_in_loop:
            raise DistopsError("run.steps() does not nest: loop over evaluation data directly.")
        self._end_step()
        feed = Feed(
            *(self._backend, self._data, data),
            step=self._step,
            is_resumed=self._is_resumed,
            until=until if until in (None, 0) else positive("until", until),
            epochs=None if epochs is None else positive("epochs", epochs),
            accumulate=None if accumulate is None else positive("accumulate", accumulate),
        )
        self._is_in_loop = True
        self._cadence.forget_pace()
        try:
            self._expect(feed.last_step)
            self._meter.begin_loop(self._step)
            with contextlib.closing(iter(feed)) as items:
                fetch = streams.next_before_reseeding if self._is_seeded else _next_or_none
                while fetched := fetch(items):
                    item, is_last = fetched
                    self._begin_step(self._step + 1, is_last=is_last)
                    yield item
                    self._end_step()
            self._meter.flush(self._step)
        finally:
            self._is_in_loop = False
            self._meter.end_loop()

    def advance(self, step: int | None = None) -> None:
        """Collective. For a loop of your own: call it at the top of each step."""
        if self._is_in_loop:
            raise DistopsError("run.steps() advances by itself: leave run.advance() out of it.")
        number = self._step + 1 if step is None else positive("step", step)
        if not self._is_step_open:
            self._meter.begin_loop(number - 1)
        self._end_step()
        self._begin_step(number, is_last=False)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Local. Merged over steps and ranks every `log_every` steps, and at the end.

        It takes the values as they are now, without waiting for the device.
        """
        self._check_open()
        self._meter.window.add(metrics, self._step)

    def log_model(self, model: Any) -> None:
        """Local. Write `model.txt`, and log the parameter counts."""
        total, trainable = count_parameters(model)
        self.log({"model/parameters": Max(total), "model/trainable": Max(trainable)})
        if self.world.is_main:
            self._directory.model.write_text(describe_model(model))

    def save(self, state: Any, *, metrics: Mapping[str, Any] | None = None) -> None:
        """Collective. Returns once the state is copied. Call it after the step's update."""
        self._check_open()
        self._persistence.save(self._step, state, metrics, self._meter.secure(self._step))
        self._cadence.note_saved()

    def restore(self, state: Any, *, step: int | str = "latest", strict: bool = True) -> Any:
        """Collective. The state from the checkpoint, or as it is where there is none.

        It also brings back the step, the random streams and the loaders. Objects with
        `load_state_dict` and torch tensors are filled in place; the rest comes only in the result.
        """
        if self._is_in_loop:
            raise DistopsError("run.restore() cannot move a running loop: call it before steps().")
        if (restored := self._persistence.restore(state, step, strict)) is None:
            return state
        self._step, self._is_resumed, self._is_step_open = restored.step, True, False
        self._meter.resume(self._step)
        return restored.state

    def close(self) -> None:
        """Collective. Merge the last metrics, wait for the last save, and end the run."""
        if self._is_closed:
            return
        try:
            self._backend.barrier()  # One rank may have had much more to do.
            self._meter.flush(self._step)
            self._persistence.wait()
        except BaseException as error:
            self._abandon(error)
            raise
        self._abandon(None)
        self._backend.leave()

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
            self._abandon(error)

    def _expect(self, last_step: int | None) -> None:
        self._meter.last_step = last_step

    def _note_foreign_save(self, folder: str, blocked_s: float) -> None:
        """Collective, for an integration. Ends the run if the job was told to stop."""
        self._meter.secure(self._step)
        self._persistence.note_foreign(self._step, folder, blocked_s)
        if self._cadence.stop_signal:
            with self:
                self._end_step()

    def _begin_step(self, step: int, *, is_last: bool) -> None:
        self._check_open()
        self._should_save = self._cadence.is_save_due(step) or is_last
        self._step, self._is_step_open, self._is_resumed = step, True, False
        probe.report_step(step)
        self._meter.begin_step(step)
        self._data.begin_step(step)
        if self._is_seeded:
            # By step, so that nothing drawn between a save and the next step can spoil a resume.
            streams.reseed(streams.derive(self._data.seed, self._data.rank, step), devices=True)

    def _end_step(self) -> None:
        if not self._is_step_open:
            return
        self._is_step_open = False
        self._meter.end_step(self._step)
        if self._should_save:
            self._cadence.note_due(self._step)
        if signum := self._cadence.stop_signal:
            self._meter.flush(self._step)
            self._persistence.wait()
            is_saved = self._persistence.saved_step == self._step
            stop = Preempted(self._step) if is_saved else Stopped(signum, self._step)
            if self.world.is_main:
                get_logger("distops").warning("%s", stop)
            raise stop

    def _check_open(self) -> None:
        if self._is_closed:
            raise DistopsError("this run is closed: use it inside its `with` block.")

    def _record_crash(self) -> None:
        """At the exit, for a run without a `with` block, such as a Trainer's."""
        if error := getattr(sys, "last_value", None):
            record_end(self._directory, self._step, error)

    def _abandon(self, error: BaseException | None) -> None:
        """Local."""
        self._is_closed = True
        atexit.unregister(self._record_crash)
        self._meter.close(0 if error is None else probe.describe(error)["code"])
        self._persistence.release()
        record_end(self._directory, self._step, error)
        self._directory.release()
        if not self._cadence.stop_signal:  # Or a repeated signal would spoil the exit code.
            self._cadence.close()


def _next_or_none(items: Iterator[Any]) -> Any:
    return next(items, None)
