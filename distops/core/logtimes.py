"""`times/rank-0002.bin`: when each part of a rank's log was written, so that the log can stay raw.

After a header come pairs of a byte offset and a Unix time, as little-endian uint64 and float64.
"""

import struct

HEADER = b"distops times 1\n"
MARK = struct.Struct("<Qd")
RESOLUTION_S = 0.01
