"""Many ranks in few words."""

from collections.abc import Collection


def to_spans(numbers: Collection[int]) -> list[tuple[int, int]]:
    """The first and the last of each unbroken run."""
    spans: list[tuple[int, int]] = []
    for number in sorted(numbers):
        if spans and spans[-1][1] == number - 1:
            spans[-1] = (spans[-1][0], number)
        else:
            spans.append((number, number))
    return spans


def describe_ranks(ranks: Collection[int], noun: str = "rank") -> str:
    """`[0, 1, 3]` as "ranks 0-1, 3". Past 8 spans the rest are only counted."""
    spans = to_spans(ranks)
    text = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in spans[:8])
    if rest := sum(high - low + 1 for low, high in spans[8:]):
        text += f" and {rest:,} more"
    return f"{noun} {text}" if len(ranks) == 1 else f"{noun}s {text}"
