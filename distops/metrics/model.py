"""What a model is made of: how many parameters, and how their values lie."""

import math
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from distops.backends.arrays import Parameter, toolkits
from distops.core.errors import DistopsError
from distops.metrics.histogram import Average, Deviation, Histogram


class ParameterCount(NamedTuple):
    total: int
    trainable: int


def count_parameters(model: Any) -> ParameterCount:
    """Local. Of the whole model even where it is sharded, with tied weights once.

    It takes a torch module, or a JAX pytree of arrays or of shapes from `jax.eval_shape`.
    """
    sizes = [(math.prod(p.array.shape), p.is_trainable) for p in _parameters(model)]
    return ParameterCount(sum(n for n, _ in sizes), sum(n for n, trains in sizes if trains))


def weight_stats(model: Any, layers: str | Iterable[str] = "*") -> dict[str, Histogram]:
    """Local. `weights/<name>/mean`, `/std` and `/histogram`, to hand to `log` or `reduce`.

    `layers` are names of parameters or of the modules above them, and may hold `*`. Each rank
    describes its own shards, so call this on all that have any. It waits for the device.
    """
    parameters = _parameters(model)
    chosen: dict[str, Any] = {}
    for pattern in [layers] if isinstance(layers, str) else layers:
        matches = {
            name: array
            for name, array, _ in parameters
            if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        }
        if parameters and not matches:
            raise DistopsError(
                f"no parameter matches {pattern!r}: names look like {parameters[0].name!r}."
            )
        chosen |= matches
    stats: dict[str, Histogram] = {}
    for name, array in chosen.items():
        histogram = Histogram.of_weights(array)
        stats[f"weights/{name}/mean"] = Average.viewing(histogram)
        stats[f"weights/{name}/std"] = Deviation.viewing(histogram)
        stats[f"weights/{name}/histogram"] = histogram
    return stats


def describe_model(model: Any) -> str:
    """The text of `model.txt`."""
    rows = [
        (p.name, str(tuple(p.array.shape)), str(p.array.dtype).removeprefix("torch."),
         f"{math.prod(p.array.shape):,}", "" if p.is_trainable else "frozen")
        for p in _parameters(model)
    ]  # fmt: skip
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    count = count_parameters(model)
    structure = ["", str(model)] if hasattr(model, "named_modules") else []
    heading = f"{count.total:,} parameters, {count.trainable:,} trainable"
    return "\n".join([heading, "", *table, *structure, ""])


def _parameters(model: Any) -> list[Parameter]:
    for toolkit in toolkits():
        if toolkit.is_model(model):
            return list(toolkit.parameters(model))
    raise DistopsError(
        f"a {type(model).__name__} is not a model: give a torch module, or a JAX pytree of arrays "
        "or shapes."
    )
