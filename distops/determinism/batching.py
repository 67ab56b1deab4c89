"""Runs a maker of batches, in this process or in workers."""

import collections
import contextlib
import random
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

from distops.determinism.makers import Maker, Task
from distops.determinism.workers import WorkerStart, worker_context


class TorchBatches:
    """torch's `DataLoader`, which is handed one task a batch."""

    def __init__(self, maker: Maker, options: Mapping[str, Any]) -> None:
        self._tasks = _Tasks()
        self._loader = _torch_loader(
            maker, {**options, "batch_size": None, "sampler": self._tasks, "collate_fn": _as_it_is}
        )

    def __call__(self, tasks: Iterable[Task]) -> Generator[Any, None, None]:
        self._tasks.source = tasks
        yield from _one_pass(self._loader)


def stream_in_workers(source: Any, options: Mapping[str, Any]) -> Iterator[Any]:
    """Each pass has new workers, since their seeds are set as they start."""
    options = {**options, "persistent_workers": False}
    yield from _one_pass(_torch_loader(source, options, random.getrandbits(63)))


def _one_pass(loader: Any) -> Iterator[Any]:
    if loader.num_workers:
        loader.multiprocessing_context = worker_context(loader.multiprocessing_context)
    batches = iter(loader)
    with contextlib.suppress(GeneratorExit):  # An error does not wait for busy workers.
        yield from batches
    # Left to the garbage collector, their queues close first, and each is awaited for 5 s.
    if hasattr(batches, "_shutdown_workers") and not loader.persistent_workers:
        batches._shutdown_workers()


def _torch_loader(dataset: Any, options: Mapping[str, Any], seed: int = 0) -> Any:
    import torch

    start = WorkerStart(options.get("worker_init_fn"))
    # Without a generator of its own, each pass would draw from the training's.
    return torch.utils.data.DataLoader(
        dataset,
        **{**options, "worker_init_fn": start, "generator": torch.Generator().manual_seed(seed)},
    )


class PlainBatches:
    """Needs no torch, which JAX may not have beside it."""

    def __init__(
        self,
        maker: Maker,
        num_workers: int = 0,
        prefetch_factor: int = 2,
        multiprocessing_context: str = "fork",
    ) -> None:
        self._maker, self._workers, self._prefetch = maker, num_workers, prefetch_factor
        self._context = worker_context(multiprocessing_context, for_pool=True)

    def __call__(self, tasks: Iterable[Task]) -> Generator[Any, None, None]:
        if not self._workers:
            yield from map(self._maker.__getitem__, tasks)
            return
        pool = ProcessPoolExecutor(
            self._workers, self._context, _adopt, (self._maker, WorkerStart())
        )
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


_maker: Maker


def _adopt(maker: Maker, start: WorkerStart) -> None:
    global _maker
    _maker = maker
    start()


def _make(task: Task) -> Any:
    return _maker[task]


def _as_it_is(batch: Any) -> Any:
    return batch
