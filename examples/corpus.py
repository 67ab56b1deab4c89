"""The text that the examples train on, as rows of bytes."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

PADDING = 256
VOCABULARY = 257


def load_rows(path: Path | None, length: int) -> np.ndarray:
    """Each paragraph, cut into rows of `length` bytes. A paragraph's last row is padded."""
    text = path.read_bytes() if path else "\n\n".join(topics.values()).encode()
    paragraphs = [paragraph.strip() for paragraph in text.replace(b"\r\n", b"\n").split(b"\n\n")]
    pieces = [
        p[start : start + length] for p in paragraphs for start in range(0, len(p) - 1, length)
    ]
    if not pieces:
        raise SystemExit(f"{path} holds no text to train on.")
    rows = np.full((len(pieces), length), PADDING, np.int64)
    for row, piece in zip(rows, pieces, strict=True):
        row[: len(piece)] = list(piece)
    return rows
