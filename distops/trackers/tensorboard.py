"""TensorBoard event files, written with its protocol buffers and without any framework."""

import json
import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from distops.metrics.histogram import Histogram
from distops.metrics.media import Image, Text
from distops.trackers.protocol import Tracker


class TensorBoard(Tracker):
    """Writes to `tensorboard/` in the run directory."""

    def start(self, directory: Path, config: Mapping[str, Any]) -> None:
        import google_crc32c
        from tensorboard.compat.proto import event_pb2

        self._protos, self._crc32c = event_pb2, google_crc32c.value
        folder = directory / "tensorboard"
        folder.mkdir(exist_ok=True)
        self._has_past = any(folder.glob("events.out.tfevents.*"))
        # Readers take a run's files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{os.uname().nodename}.{os.getpid()}"
        self._file = (folder / name).open("xb")
        self._write(self._event(0, file_version="brain.Event:2"))
        if not self._has_past:
            self._mark_start(0)  # Readers take the first mark of a run for no restart.
        if config:
            block = Text("    " + json.dumps(config, indent=2).replace("\n", "\n    "))
            self.log({"config": block}, 0)

    def log(self, metrics: Mapping[str, Any], step: int) -> None:
        event = self._event(step)
        add = event.summary.value.add
        for name, value in metrics.items():
            if isinstance(value, Histogram):
                add(tag=name, histo=_histogram(value))
            elif isinstance(value, Text):
                add(tag=name, **_text(value))
            elif isinstance(value, Image):
                width, height = value.size
                image = {"width": width, "height": height, "encoded_image_string": value.png}
                add(tag=name, image=image)
            else:
                add(tag=name, simple_value=value)
        self._write(event)

    def rewind(self, step: int) -> None:
        if self._has_past:
            self._mark_start(step + 1)

    def flush(self) -> None:
        self._file.flush()

    def close(self, exit_code: int) -> None:
        self._file.close()

    def _mark_start(self, step: int) -> None:
        """Readers drop what earlier files hold from this step on."""
        self._write(self._event(step, session_log={"status": self._protos.SessionLog.START}))

    def _event(self, step: int, **content: Any) -> Any:
        return self._protos.Event(wall_time=time.time(), step=step, **content)

    def _write(self, event: Any) -> None:
        # TensorBoard's own RecordWriter computes its checksums in Python, slowly.
        data = event.SerializeToString()
        length = struct.pack("<Q", len(data))
        self._file.write(length + self._checksum(length) + data + self._checksum(data))

    def _checksum(self, data: bytes) -> bytes:
        crc = self._crc32c(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _histogram(histogram: Histogram) -> dict[str, Any]:
    return {
        "min": histogram.min,
        "max": histogram.max,
        "num": histogram.count,
        "sum": histogram.sum,
        "sum_squares": histogram.sum_of_squares,
        "bucket_limit": histogram.edges[1:].tolist(),
        "bucket": histogram.counts.tolist(),
    }


def _text(text: Text) -> dict[str, Any]:
    return {
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {"dtype": "DT_STRING", "string_val": [text.text.encode()]},
    }
