"""Runs a maker of batches, in this process or in workers."""

import atexit
import collections
import contextlib
import functools
import gc
import multiprocessing.util
import os
import random
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any

from distops.core import variables
from distops.core.collector import collector_paused
from distops.core.signals import PREEMPTIONS
from distops.determinism.makers import Maker, Task


class WorkerStart:
    """Runs first in each worker.

    Schedulers signal every process of a job, and a dead worker would break the last save. So a
    worker ends only for its supervisor, for a rank that is exiting, or when its rank is gone.
    """

    def __init__(self, users: Callable[[int], object] | None = None) -> None:
        self._users, self._is_exiting = users, _exit_flag(os.getpid())

    def __call__(self, worker: int = 0) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTIONS)
        threading.Thread(target=self._await_the_end, args=(os.getppid(),), daemon=True).start()
        if self._users:
            self._users(worker)

    def _await_the_end(self, parent: int) -> None:
        supervisor = int(os.environ.get(variables.SUPERVISOR_PID, "-1"))
        while os.getppid() == parent and not self._is_exiting.value:
            received = signal.sigtimedwait(PREEMPTIONS, 0.5)
            if received and received.si_pid == supervisor:
                break
        os._exit(0)


@functools.cache
def _exit_flag(pid: int) -> Any:
    """Set before multiprocessing's own exit handler terminates the workers and waits for them."""
    flag = multiprocessing.RawValue("b", 0)
    atexit.register(setattr, flag, "value", 1)
    return flag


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
    yield from _one_pass(_torch_loader(source, options, random.getrandbits(63)))


def _one_pass(loader: Any) -> Iterator[Any]:
    batches = iter(loader)
    try:
        yield from batches
    finally:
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
        context = multiprocessing.get_context(multiprocessing_context)
        self._context = _Forking() if isinstance(context, ForkContext) else context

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


class _ForkedWorker(ForkProcess):
    """Keeps off the rank's garbage, whose finalizers may need a lock that was held at the fork."""

    def start(self) -> None:
        with collector_paused():
            super().start()

    def run(self) -> None:
        gc.freeze()
        gc.callbacks.clear()  # JAX's frees the rank's arrays, under a lock too.
        gc.enable()
        super().run()
        sys.stdout.flush()
        os._exit(0)  # Python's way out takes locks that another pool may have held at the fork.


class _Forking(ForkContext):
    Process = _ForkedWorker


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
