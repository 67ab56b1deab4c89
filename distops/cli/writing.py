"""A command's output file."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from distops.core.errors import DistopsError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """What is there stays until the new file is whole."""
    is_device = path.exists() and not path.is_file()  # Such as /dev/stdout.
    draft = path if is_device else path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            yield file
        if not is_device:
            draft.replace(path)
    except OSError as error:
        raise DistopsError(
            f"cannot write {path} ({error.strerror}): name another with -o."
        ) from None
    finally:
        if not is_device and draft.exists():
            draft.unlink()
