"""Host and device memory."""

import functools
import os

import psutil

from distops.backends.arrays import toolkits
from distops.metrics.values import Max, MaxByRank, Min, MinByRank

_GIB = 2**30
_process = functools.cache(psutil.Process)


def memory_stats() -> dict[str, Max | Min]:
    """Local. This rank's memory. Reduced, each value is the worst rank's, named in `<name>_rank`.

    Without a device there are no device keys. Free memory is a `Min`, and the rest are `Max`.
    """
    stats: dict[str, Max | Min] = {
        "memory/host_rss_gib": MaxByRank(_process(os.getpid()).memory_info().rss / _GIB)
    }
    for toolkit in toolkits():
        for name, size in toolkit.device_memory().items():
            kind = MinByRank if name == "free" else MaxByRank
            stats[f"memory/device_{name}_gib"] = kind(size / _GIB)
    return stats
