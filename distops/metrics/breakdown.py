"""The summary of a `Breakdown`, once its scores are merged."""

import json
import math
from collections.abc import Mapping
from typing import Any

from distops.metrics.media import Text
from distops.metrics.values import Breakdown

# The options of a score, which tell it from other metrics under the same prefix.
SCORE = " in a Breakdown"


def describe(breakdown: Breakdown) -> str:
    """Its options, for ranks that did not log it."""
    names = ("higher_is_better", "top", "thresholds", "tolerance")
    return json.dumps({name: getattr(breakdown, name) for name in names})


class Summaries:
    """Remembers each key's best score."""

    def __init__(self) -> None:
        self._bests: dict[str, dict[str, float]] = {}

    def summarise(
        self, name: str, options: str, merged: Mapping[str, Any]
    ) -> tuple[dict[str, Any], str | None]:
        """The metrics that sum it up, and a warning if keys have fallen."""
        rules = Breakdown({}, **json.loads(options))
        sign = 1 if rules.higher_is_better else -1
        scores = {
            key.removeprefix(f"{name}/"): score
            for key, score in merged.items()
            if key.startswith(f"{name}/") and isinstance(score, int | float)
        }
        if not scores:
            return {}, None
        order = sorted(scores, key=lambda key: (math.isnan(scores[key]), -sign * scores[key], key))
        summary: dict[str, Any] = {
            f"{name}_mean": sum(scores.values()) / len(scores),
            f"{name}_best": _listing(order[: rules.top], scores),
            f"{name}_worst": _listing(order[::-1][: rules.top], scores),
        }
        for threshold in rules.thresholds:
            summary[f"{name}_above_{threshold:g}"] = sum(s > threshold for s in scores.values())

        bests = self._bests.setdefault(name, {})
        falls = {key: sign * (bests[key] - scores[key]) for key in scores if key in bests}
        # Means of equal scores differ in their last bits.
        fallen = [k for k in falls if falls[k] > rules.tolerance + 1e-12 * abs(bests[k])]
        fallen.sort(key=lambda key: -falls[key])
        changes = [f"{key} {bests[key]:.4g} to {scores[key]:.4g}" for key in fallen[: rules.top]]
        bests.update({k: s for k, s in scores.items() if math.isfinite(s) and falls.get(k, 0) <= 0})
        if not changes:
            return summary, None
        count = f"{len(fallen)} of {len(scores)}"
        return summary, f"{name}: {count} fell from their best, most of all {', '.join(changes)}"


def _listing(keys: list[str], scores: Mapping[str, float]) -> Text:
    return Text(", ".join(f"{key} {scores[key]:.4g}" for key in keys))
