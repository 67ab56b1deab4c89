"""Reads what the trackers wrote, the way their own tools do."""

import json
import struct

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

_BLOCK, _HEADER = 32_768, 7
_WHOLE, _LAST = 1, 4


def read_tensorboard(run_dir):
    events = EventAccumulator(str(run_dir / "tensorboard"), size_guidance={"scalars": 0})
    return events.Reload()


def read_wandb(path):
    """The records of an offline run: a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces, records = path.read_bytes(), _HEADER, b"", []
    while at + _HEADER <= len(data):
        if (room := _BLOCK - at % _BLOCK) < _HEADER:
            at += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + _HEADER : at + _HEADER + length]
        at += _HEADER + length
        if kind in (_WHOLE, _LAST):
            records.append(Record.FromString(pieces))
            pieces = b""
    return records


def wandb_history(records):
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row.item}
        for row in (record.history for record in records if record.HasField("history"))
    ]


def wandb_exit_codes(records):
    return [record.exit.exit_code for record in records if record.HasField("exit")]
