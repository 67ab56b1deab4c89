"""What the commands' parsers share."""

import argparse
import re
from typing import NoReturn

from distops.core.errors import DistopsError

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


class Parser(argparse.ArgumentParser):
    def __init__(
        self, prog: str, description: str | None = None, example: str = "", **_: object
    ) -> None:
        # An abbreviation that works today would stop working when a flag is added.
        super().__init__(
            prog, description=description, epilog=f"example: {example}", allow_abbrev=False
        )

    def error(self, message: str) -> NoReturn:
        raise DistopsError(f"{message}; see `{self.prog} --help`.")


def seconds(text: str) -> float:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+) ?([smhd]?)", text.strip(), re.ASCII)
    if found is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 2, 30s, 15m or 1.5h")
    return float(found[1]) * _SECONDS[found[2]]


def rank_list(text: str) -> frozenset[int] | None:
    """`0,2-3`; `none`; or `all`, which gives None."""
    if text in ("all", ""):
        return None
    ranks: set[int] = set()
    for part in text.split(",") if text != "none" else ():
        found = re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", part.strip(), re.ASCII)
        if found is None or int(found[1]) > int(found[2] or found[1]):
            raise argparse.ArgumentTypeError(f"{text!r} is not all, none or ranks such as 0,2-3")
        ranks.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return frozenset(ranks)
