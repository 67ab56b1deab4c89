"""Lengths of time, as people write and read them."""

import re

from distops.core.errors import DistopsError

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def parse_duration(text: str) -> float:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d{0,9})?|\.\d{1,9}) ?([smhd]?)", text.strip(), re.ASCII)
    if found is None:
        raise DistopsError(f"{text!r:.40} is not a time such as 30s, 15m or 1.5h")
    return float(found[1]) * _SECONDS[found[2]]


def describe_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{1000 * seconds:.{2 if seconds < 0.0995 else 3}g} ms"
    if seconds < 7200:
        return f"{seconds:.3g} s" if seconds < 120 else f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 172_800 else f"{seconds / 86_400:,.1f} days"
