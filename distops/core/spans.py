"""Many ranks in few words."""

from collections.abc import Collection


def describe_ranks(ranks: Collection[int]) -> str:
    """`[0, 1, 3]` as "ranks 0-1, 3". Past 8 spans the rest are only counted."""
    spans: list[list[int]] = []
    for rank in sorted(ranks):
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    text = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in spans[:8])
    if rest := sum(high - low + 1 for low, high in spans[8:]):
        text += f" and {rest:,} more"
    return f"rank {text}" if len(ranks) == 1 else f"ranks {text}"
