"""The ranks' logs as one: merged by time, with equal lines folded."""

import bisect
import heapq
import re
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from distops.insight.loglines import Line, LogReader
from distops.insight.records import Records
from distops.insight.status import is_live

_FOLD_S = 3.0  # How far apart equal lines may be.
_MAX_PENDING_BYTES = 16 << 20
_BUFFER_BYTES = 32 << 20  # For all ranks together.
_POLL_S = 0.5


class Folded(NamedTuple):
    line: Line  # The first of them.
    ranks: list[int]


def logged_ranks(records: Records) -> list[int]:
    names = (re.fullmatch(r"rank-(\d{4,9})\.log", path.name) for path in records.dir.logs.glob("*"))
    return sorted(int(name[1]) for name in names if name)


def read_logs(
    records: Records,
    ranks: Collection[int] | None,
    is_wanted: Callable[[Line], bool],
    *,
    follow: bool,
) -> Iterator[Folded]:
    """With `follow`, until the job has ended."""
    readers: dict[int, LogReader] = {}
    while True:
        is_final = not (follow and is_live(records, records.nodes()))
        chosen = [rank for rank in logged_ranks(records) if ranks is None or rank in ranks]
        block_bytes = min(max(_BUFFER_BYTES // 4 // max(len(chosen), 1), 2048), 1 << 18)
        readers |= {
            rank: LogReader(records, rank, block_bytes) for rank in chosen if rank not in readers
        }
        streams = [filter(is_wanted, reader.read(is_final=is_final)) for reader in readers.values()]
        yield from fold(heapq.merge(*streams, key=lambda line: line.time))
        if is_final:
            return
        time.sleep(_POLL_S)


def fold(lines: Iterable[Line]) -> Iterator[Folded]:
    """A line joins an equal one only where that keeps its own rank's lines in order."""
    pending: deque[Folded] = deque()
    numbers_by_text: dict[str, list[int]] = {}  # Entries are numbered as they come.
    last_of_rank: dict[int, int] = {}
    first = size = 0  # The number of the oldest entry that is pending, and what they all take.
    for line in lines:
        while pending and (pending[0].line.time < line.time - _FOLD_S or size > _MAX_PENDING_BYTES):
            yield (oldest := pending.popleft())
            first, size = first + 1, size - len(oldest.line.text) - 300
            numbers = numbers_by_text[oldest.line.text]
            del numbers[0]
            if not numbers:
                del numbers_by_text[oldest.line.text]
        numbers = numbers_by_text.setdefault(line.text, [])
        index = bisect.bisect(numbers, last_of_rank.get(line.rank, -1))
        if index == len(numbers):
            numbers.append(first + len(pending))
            pending.append(Folded(line, []))
            size += len(line.text) + 300
        last_of_rank[line.rank] = numbers[index]
        pending[numbers[index] - first].ranks.append(line.rank)
    yield from pending
