"""One rank's running total for one metric, and its place in the two vectors that ranks reduce.

Ranks first take the maximum of their `maxes`, and then add up their `sums`. All are float64.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from distops.backends.arrays import Number
from distops.core.errors import DistopsError
from distops.metrics.histogram import BINS, Histogram
from distops.metrics.media import Image, Text

_LIMB = 2**32  # float64 adds up 2**21 limbs exactly.
_RANKS = 2**20


class Tally:
    kind: ClassVar[str]
    n_maxes: ClassVar[int] = 0
    n_sums: ClassVar[int] = 0
    adds_up: ClassVar[bool] = False  # So that ranks which share their data must count once.

    step = 0  # At which it was last logged.
    nonfinite: float | None = None  # The first NaN or infinity that went in.

    def maxes(self, rank: int) -> Sequence[float]:
        return ()

    def sums(self, maxes: Sequence[float]) -> Sequence[float]:
        return ()

    @classmethod
    def result(cls, maxes: Sequence[float], sums: Sequence[float]) -> Any:
        """None where nothing counted."""

    def _watch(self, value: Number) -> None:
        if value - value != 0 and self.nonfinite is None:
            self.nonfinite = value


class MeanTally(Tally):
    kind, n_sums = "Mean", 2
    _total = _weight = 0.0

    def add(self, value: Number, weight: Number = 1) -> None:
        if weight < 0:
            raise DistopsError(f"its weight is {weight}; give 0 or more")
        if weight:
            self._total += value * weight
            self._weight += weight
            self._watch(value * weight)

    def sums(self, maxes: Sequence[float]) -> Sequence[float]:
        return self._total, self._weight

    @classmethod
    def result(cls, maxes: Sequence[float], sums: Sequence[float]) -> float | None:
        return sums[0] / sums[1] if sums[1] else None


class SumTally(Tally):
    """Whole numbers travel as three limbs beside the floats. What spans the ranks is kept apart."""

    kind, n_sums, adds_up = "Sum", 10, True

    def __init__(self) -> None:
        self._wholes, self._floats = [0, 0], [0.0, 0.0]
        self._has_float = self._spans_ranks = False

    def add(self, value: Number, spans_ranks: bool = False) -> None:
        if isinstance(value, float):
            self._floats[spans_ranks] += value
            self._has_float = True
            self._watch(value)
        else:
            self._wholes[spans_ranks] += value
        self._spans_ranks |= spans_ranks

    def sums(self, maxes: Sequence[float]) -> Sequence[float]:
        slots: list[float] = [self._has_float, self._spans_ranks]
        for whole, rest in zip(self._wholes, self._floats, strict=True):
            slots += [whole % _LIMB, whole // _LIMB % _LIMB, whole // _LIMB**2, rest]
        return slots

    @classmethod
    def result(cls, maxes: Sequence[float], sums: Sequence[float]) -> Number:
        copies = max(int(sums[1]), 1)
        own, shared = (sum(int(sums[at + n]) * _LIMB**n for n in range(3)) for at in (2, 6))
        whole: int = own + shared // copies
        return whole + sums[5] + sums[9] / copies if sums[0] else whole


class RateTally(SumTally):
    kind = "Rate"


class MaxTally(Tally):
    kind, n_maxes, n_sums = "Max", 1, 2
    _sign: ClassVar[int] = 1
    _best = -math.inf
    _has_float = _has_nan = False

    def add(self, value: Number) -> None:
        self._best = max(self._best, self._sign * value)
        self._has_float |= isinstance(value, float)
        self._has_nan |= value != value
        self._watch(value)

    def maxes(self, rank: int) -> Sequence[float]:
        return (self._best,)

    def sums(self, maxes: Sequence[float]) -> Sequence[float]:
        return self._has_float, self._has_nan

    @classmethod
    def result(cls, maxes: Sequence[float], sums: Sequence[float]) -> Number:
        best = cls._sign * maxes[0]
        return math.nan if sums[1] else best if sums[0] else int(best)


class MinTally(MaxTally):
    kind, _sign = "Min", -1


class MaxByRankTally(MaxTally):
    kind, n_maxes = "MaxByRank", 2

    def maxes(self, rank: int) -> Sequence[float]:
        # float32's bits sort as its values do, and leave room in a float64 for the rank.
        (bits,) = struct.unpack("I", struct.pack("f", abs(self._best)))
        return self._best, math.copysign(bits, self._best) * _RANKS + (_RANKS - 1 - rank)

    @staticmethod
    def holder(maxes: Sequence[float]) -> int:
        return _RANKS - 1 - int(maxes[1]) % _RANKS


class MinByRankTally(MaxByRankTally):
    kind, _sign = "MinByRank", -1


class MomentsTally(Tally):
    n_maxes, n_sums = 2, 5

    def __init__(self) -> None:
        self._merged = Histogram()

    def add(self, histogram: Histogram) -> None:
        self._merged.merge(histogram)
        self._watch(math.nan if histogram.nonfinite else 0)

    def maxes(self, rank: int) -> Sequence[float]:
        return -self._merged.min, self._merged.max

    def sums(self, maxes: Sequence[float]) -> Sequence[float]:
        mine = self._merged
        return mine.share, mine.count, mine.nonfinite, mine.sum, mine.sum_of_squares

    @staticmethod
    def _histogram(maxes: Sequence[float], sums: Sequence[float]) -> Histogram:
        count, nonfinite, total, squares, *counts = np.divide(sums[1:], max(sums[0], 1)).tolist()
        merged = Histogram()
        merged.count, merged.nonfinite = round(count), math.ceil(nonfinite)
        merged.sum, merged.sum_of_squares = total, squares
        merged.min, merged.max = -maxes[0], maxes[1]
        if counts:
            merged.set_counts(np.array(counts))
        return merged


class AverageTally(MomentsTally):
    kind = "Average"

    @classmethod
    def result(cls, maxes: Sequence[float], sums: Sequence[float]) -> float | None:
        return cls._histogram(maxes, sums).mean if sums[1] or sums[2] else None


class DeviationTally(MomentsTally):
    kind = "Deviation"

    @classmethod
    def result(cls, maxes: Sequence[float], sums: Sequence[float]) -> float | None:
        return cls._histogram(maxes, sums).std if sums[1] or sums[2] else None


class HistogramTally(MomentsTally):
    kind, n_sums = "Histogram", 5 + BINS

    def sums(self, maxes: Sequence[float]) -> Sequence[float]:
        return (*super().sums(maxes), *self._merged.counts_between(-maxes[0], maxes[1]).tolist())

    @classmethod
    def result(cls, maxes: Sequence[float], sums: Sequence[float]) -> Histogram | None:
        return cls._histogram(maxes, sums) if sums[1] else None


class MediaTally(Tally):
    """Only the choice of a rank is reduced. The content travels afterwards."""

    n_maxes = 1
    latest: Text | Image

    def add(self, media: Text | Image) -> None:
        self.latest = media

    def maxes(self, rank: int) -> Sequence[float]:
        return (-rank,)


class TextTally(MediaTally):
    kind = "Text"


class ImageTally(MediaTally):
    kind = "Image"


class BreakdownTally(Tally):
    """Stands for the summary. Each score is a metric of its own."""

    kind = "Breakdown"
    options = ""  # As JSON.

    def add(self, options: str) -> None:
        self.options = options


TALLIES: dict[str, Any] = {
    tally.kind: tally
    for tally in (
        *(MeanTally, SumTally, RateTally, MaxTally, MinTally, MaxByRankTally, MinByRankTally),
        *(AverageTally, DeviationTally, HistogramTally, TextTally, ImageTally, BreakdownTally),
    )
}
