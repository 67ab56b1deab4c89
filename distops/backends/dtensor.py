"""Which blocks of a DTensor this rank holds, from its mesh and placements alone."""

import functools
from typing import Any

import numpy as np
import torch

from distops.backends.arrays import Shard
from distops.core.errors import DistopsError


def local_shards(array: Any) -> list[Shard]:
    coordinate = array.device_mesh.get_coordinate()
    if coordinate is None:
        return []
    placements = tuple(array.placements)
    if any(placement.is_partial() for placement in placements):
        raise DistopsError("it is a partial sum; call .redistribute() or .full_tensor() first")
    with torch.no_grad():
        local = array.to_local().detach()
    blocks: list[tuple[tuple[int, ...], Any]] = [((), local)]
    spans = _spans(
        tuple(array.shape), tuple(array.device_mesh.shape), placements, tuple(coordinate)
    )
    for dim, runs in enumerate(spans):
        if sum(length for _, length in runs) != local.shape[dim] and local.numel():
            raise DistopsError(f"its local shape {tuple(local.shape)} does not fit {placements}")
    if not local.numel():
        return []
    for dim, runs in enumerate(spans):
        if len(runs) == 1:
            blocks = [((*offset, runs[0][0]), block) for offset, block in blocks]
            continue
        lengths = [length for _, length in runs]
        blocks = [
            ((*offset, start), part)
            for offset, block in blocks
            for (start, _), part in zip(runs, block.split(lengths, dim), strict=True)
        ]
    return [Shard(offset, block) for offset, block in blocks]


@functools.lru_cache(maxsize=4096)
def _spans(
    shape: tuple[int, ...], mesh: tuple[int, ...], placements: tuple[Any, ...], at: tuple[int, ...]
) -> list[list[tuple[int, int]]]:
    """For each dimension, the runs of global indices held here, as (start, length)."""
    spans = []
    for dim, size in enumerate(shape):
        cuts = [
            (placement, ranks, index)
            for placement, ranks, index in zip(placements, mesh, at, strict=True)
            if hasattr(placement, "dim") and placement.dim % len(shape) == dim
        ]
        indices = np.arange(size if cuts else 0)
        for placement, ranks, index in cuts:
            # FSDP over tensor parallelism takes its part of each part that the latter will take.
            factor = int(getattr(placement, "split_factor", 1))
            parts = [_chunk(_chunk(indices, factor, n), ranks, index) for n in range(factor)]
            indices = np.concatenate(parts)
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        spans.append([(int(run[0]), len(run)) for run in runs if len(run)] if cuts else [(0, size)])
    return spans


def _chunk(indices: np.ndarray, chunks: int, index: int) -> np.ndarray:
    """As `torch.chunk` cuts: equal parts, of which the last may be short or empty."""
    length = -(-len(indices) // chunks)
    return indices[index * length : (index + 1) * length]
