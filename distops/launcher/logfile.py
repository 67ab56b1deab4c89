"""A rank's log file, and the times of its lines."""

import os
import time
from pathlib import Path
from typing import BinaryIO

from distops.core import logtimes
from distops.core.writing import open_for_append, write_all
from distops.launcher.console import Console


class LogFile:
    def __init__(self, path: Path, times: Path, console: Console) -> None:
        self._path, self._times_path, self._console = path, times, console
        self._files: tuple[BinaryIO, BinaryIO] | None = None
        self._marked_at = 0.0
        self._has_warned = False

    def write(self, data: bytes) -> None:
        """It is tried again each time, since disks get freed."""
        try:
            log, times = self._files = self._files or self._open()
            start, now = log.seek(0, os.SEEK_END), time.time()
            write_all(log.fileno(), data)
            if abs(now - self._marked_at) >= logtimes.RESOLUTION_S:
                self._marked_at = now
                write_all(times.fileno(), logtimes.MARK.pack(start, now))
        except OSError as error:
            self.close()
            if not self._has_warned:
                self._console.say(
                    f"distops: cannot write {self._path} ({error.strerror}); training goes on, "
                    "and this log will have a gap."
                )
            self._has_warned = True

    def close(self) -> None:
        for file in self._files or ():
            file.close()
        self._files = None

    def _open(self) -> tuple[BinaryIO, BinaryIO]:
        self._times_path.parent.mkdir(exist_ok=True)
        times = self._times_path.open("ab", buffering=0)
        try:
            size = times.tell()
            times.truncate(size := size - size % logtimes.MARK.size)  # A torn mark.
            if not size:
                times.write(logtimes.HEADER)
            return open_for_append(self._path), times
        except OSError:
            times.close()
            raise
