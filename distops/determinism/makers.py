"""Makes one batch from its indices, with random numbers that do not depend on who makes it."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from distops.determinism import streams

Collate = Callable[[list[Any]], Any]
Task = tuple[int, list[int]]  # The epoch's seed, and the indices of one batch.


class Maker(Protocol):
    """A data set whose items are whole batches."""

    reseeds: bool

    def __getitem__(self, task: Task) -> Any: ...


def choose_maker(dataset: Any, collate: Collate | None, *, gives_tensors: bool) -> Maker:
    if collate is None and _is_in_memory(dataset, gives_tensors):
        return ByRows(dataset, gives_tensors)
    return BySample(dataset, collate or default_collate(gives_tensors))


class BySample:
    """Each sample is seeded by its epoch and index."""

    reseeds = True

    def __init__(self, dataset: Any, collate: Collate) -> None:
        self._dataset, self._collate = dataset, collate
        # torch's Subset has the method too, but only fetches one by one.
        is_subset = hasattr(dataset, "indices")
        self._takes_batches = getattr(dataset, "__getitems__", None) and not is_subset

    def __getitem__(self, task: Task) -> Any:
        seed, indices = task
        if self._takes_batches:
            streams.reseed(streams.derive(seed, indices[0]), devices=False)
            return self._collate(self._dataset.__getitems__(indices))
        samples = []
        for index in indices:
            streams.reseed(streams.derive(seed, index), devices=False)
            samples.append(self._dataset[index])
        return self._collate(samples)


class ByRows:
    """The same batches in one copy, from arrays. They draw nothing, so nothing is seeded."""

    reseeds = False

    def __init__(self, dataset: Any, gives_tensors: bool) -> None:
        self._dataset, self._gives_tensors = dataset, gives_tensors

    def __getitem__(self, task: Task) -> Any:
        dataset, rows = self._dataset, np.array(task[1])
        if isinstance(dataset, np.ndarray) and not self._gives_tensors:
            return np.ascontiguousarray(dataset[rows])
        import torch

        if isinstance(dataset, np.ndarray):
            return torch.as_tensor(np.ascontiguousarray(dataset[rows]))
        index = torch.from_numpy(rows)
        if isinstance(dataset, torch.Tensor):
            return _select(dataset, index)
        return [_select(tensor, index) for tensor in dataset.tensors]


def _select(tensor: Any, index: Any) -> Any:
    return tensor.index_select(0, index if tensor.is_cpu else index.to(tensor.device))


def default_collate(gives_tensors: bool) -> Collate:
    if not gives_tensors:
        return _collate_numpy
    from torch.utils import data

    collate: Collate = data.default_collate
    return collate


def _collate_numpy(samples: list[Any]) -> Any:
    first = samples[0]
    if isinstance(first, Mapping):
        return {name: _collate_numpy([sample[name] for sample in samples]) for name in first}
    is_numbers = isinstance(first, list) and all(isinstance(n, int | float) for n in first)
    if isinstance(first, tuple | list) and not is_numbers:
        columns = [_collate_numpy(list(column)) for column in zip(*samples, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)
    return samples if isinstance(first, str | bytes) else np.stack(samples)


def _is_in_memory(dataset: Any, gives_tensors: bool) -> bool:
    """By exact types, since a subclass may augment."""
    if type(dataset) in (np.ndarray, np.memmap):
        return bool(dataset.dtype.kind in "biuf" and dataset.dtype.isnative)
    if not gives_tensors:
        return False
    torch = sys.modules["torch"]
    tensors = dataset.tensors if type(dataset) is torch.utils.data.TensorDataset else [dataset]
    # torch cannot select from every dtype, such as uint16.
    floats = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    usual = (*floats, torch.uint8, torch.int32, torch.int64, torch.bool)
    return all(
        type(each) is torch.Tensor and each.layout is torch.strided and each.dtype in usual
        for each in tensors
    )
