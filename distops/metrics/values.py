"""The types that say how a number merges over steps and ranks."""

from collections.abc import Iterable, Mapping
from typing import Any

from distops.core.errors import DistopsError


class Scalar:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = _without_graph(value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value!r})"


class Mean(Scalar):
    """The weighted mean. With weight 0 the value is ignored, even if it is NaN."""

    __slots__ = ("weight",)

    def __init__(self, value: Any, weight: Any = 1) -> None:
        self.value, self.weight = _without_graph(value), _without_graph(weight)

    def __repr__(self) -> str:
        return f"Mean({self.value!r}, weight={self.weight!r})"


class Sum(Scalar):
    """The total; exact for whole numbers. An array that spans the ranks counts once."""

    __slots__ = ()


class Rate(Scalar):
    """The total per second, over the time since the previous merge."""

    __slots__ = ()


class Max(Scalar):
    """The largest value."""

    __slots__ = ()


class Min(Scalar):
    """The smallest value."""

    __slots__ = ()


class MaxByRank(Max):
    """Also gives `<name>_rank`, the rank that held it."""

    __slots__ = ()


class MinByRank(Min):
    """Also gives `<name>_rank`, the rank that held it."""

    __slots__ = ()


class Breakdown:
    """A score for each class or task: a number, or a `Mean` with its count as the weight.

    Merged, it gives `<name>/<key>` for each key, `<name>_mean` over the keys, the `top` best and
    worst as the texts `<name>_best` and `<name>_worst`, and `<name>_above_<threshold>`, a count of
    keys. Keys that have fallen more than `tolerance` from their own best get a warning.
    """

    __slots__ = ("higher_is_better", "scores", "thresholds", "tolerance", "top")

    def __init__(
        self,
        scores: Mapping[Any, Any],
        *,
        higher_is_better: bool = True,
        top: int = 5,
        thresholds: Iterable[float] = (),
        tolerance: float = 0.0,
    ) -> None:
        if not isinstance(scores, Mapping):
            raise DistopsError(
                f"Breakdown got a {type(scores).__name__}: give a dict of scores by class."
            )
        if top < 1:
            raise DistopsError(f"Breakdown got top={top}: give 1 or more.")
        self.scores = dict(scores)
        self.higher_is_better, self.top = bool(higher_is_better), int(top)
        self.thresholds, self.tolerance = tuple(map(float, thresholds)), float(tolerance)


def _without_graph(value: Any) -> Any:
    return value.detach() if getattr(value, "requires_grad", False) else value
