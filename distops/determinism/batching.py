"""Makes batches, in this process or in workers, with random numbers that depend on neither."""

import collections
import contextlib
import multiprocessing
import os
import random
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from distops.core import variables
from distops.determinism import streams

Collate = Callable[[list[Any]], Any]
Task = tuple[int, list[int]]  # The epoch's seed, and the indices of one batch.
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT}


class BatchMaker:
    """A data set whose items are whole batches. Each sample is seeded by its epoch and index."""

    def __init__(self, dataset: Any, collate: Collate) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, task: Task) -> Any:
        seed, indices = task
        with streams.set_aside():
            # torch's Subset has the method too, but only fetches one by one.
            if getattr(self._dataset, "__getitems__", None) and not hasattr(
                self._dataset, "indices"
            ):
                streams.reseed(streams.derive(seed, indices[0]), devices=False)
                return self._collate(self._dataset.__getitems__(indices))
            samples = []
            for index in indices:
                streams.reseed(streams.derive(seed, index), devices=False)
                samples.append(self._dataset[index])
            return self._collate(samples)


def collate_numpy(samples: list[Any]) -> Any:
    first = samples[0]
    if isinstance(first, Mapping):
        return {name: collate_numpy([sample[name] for sample in samples]) for name in first}
    is_numbers = isinstance(first, list) and all(isinstance(n, int | float) for n in first)
    if isinstance(first, tuple | list) and not is_numbers:
        columns = [collate_numpy(list(column)) for column in zip(*samples, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)
    return samples if isinstance(first, str | bytes) else np.stack(samples)


class WorkerStart(NamedTuple):
    """Runs first in each worker."""

    users: Callable[[int], object] | None

    def __call__(self, worker: int = 0) -> None:
        # Schedulers signal every process of a job, and a dead worker would break the last save.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        threading.Thread(target=_obey_only_the_job, args=(os.getppid(),), daemon=True).start()
        if self.users:
            self.users(worker)


def _obey_only_the_job(parent: int) -> None:
    supervisor = int(os.environ.get(variables.SUPERVISOR_PID, parent))
    while os.getppid() == parent:
        received = signal.sigtimedwait(_STOP_SIGNALS, 1.0)
        is_ours = received and received.si_pid in (parent, supervisor)
        if received and is_ours and received.si_signo == signal.SIGTERM:
            break
    os._exit(0)


class TorchBatches:
    """torch's `DataLoader`, which is handed one task a batch."""

    def __init__(self, maker: BatchMaker, options: Mapping[str, Any]) -> None:
        self._tasks = _Tasks()
        self._loader = _torch_loader(
            maker, {**options, "batch_size": None, "sampler": self._tasks, "collate_fn": _as_it_is}
        )

    def __call__(self, tasks: Iterable[Task]) -> Generator[Any, None, None]:
        self._tasks.source = tasks
        yield from self._loader


def stream_in_workers(source: Any, options: Mapping[str, Any]) -> Iterator[Any]:
    yield from _torch_loader(source, options, random.getrandbits(63))


def _torch_loader(dataset: Any, options: Mapping[str, Any], seed: int = 0) -> Any:
    import torch

    start = WorkerStart(options.get("worker_init_fn"))
    # Without a generator of its own, each pass would draw from the training's.
    return torch.utils.data.DataLoader(
        dataset,
        **{**options, "worker_init_fn": start, "generator": torch.Generator().manual_seed(seed)},
    )


class NumpyBatches:
    """For JAX, which may have no torch beside it."""

    def __init__(
        self,
        maker: BatchMaker,
        num_workers: int = 0,
        prefetch_factor: int = 2,
        multiprocessing_context: str = "fork",
    ) -> None:
        self._maker, self._workers, self._prefetch = maker, num_workers, prefetch_factor
        self._context = multiprocessing.get_context(multiprocessing_context)

    def __call__(self, tasks: Iterable[Task]) -> Generator[Any, None, None]:
        if not self._workers:
            yield from map(self._maker.__getitem__, tasks)
            return
        pool = ProcessPoolExecutor(self._workers, self._context, _adopt, (self._maker,))
        with contextlib.ExitStack() as stack:
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)
            ahead: collections.deque[Future[Any]] = collections.deque()
            for task in tasks:
                ahead.append(pool.submit(_make, task))
                if len(ahead) > self._workers * self._prefetch:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()


class _Tasks:
    source: Iterable[Task] = ()

    def __iter__(self) -> Any:
        # Lazily, since a DataLoader may ask for an iterator that it never uses.
        yield from self.source


_maker: BatchMaker


def _adopt(maker: BatchMaker) -> None:
    global _maker
    _maker = maker
    WorkerStart(None)()


def _make(task: Task) -> Any:
    return _maker[task]


def _as_it_is(batch: Any) -> Any:
    return batch
