"""Where the ranks of a job meet."""

import os
import socket
import time
import zlib

from distops.core.errors import DistopsError
from distops.core.ranks import World

# What sets one job apart from the others on a machine, under srun and under mpirun.
_JOB_IDS = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
_EAGER_S = 30.0
_PORTS = range(29_600, 32_700)


def meeting_point(place: World) -> tuple[str, int]:
    """The host and the port on which rank 0 listens."""
    host = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if place.nodes == 1 else "")
    port = os.environ.get("MASTER_PORT", "")
    if not host:
        raise DistopsError(
            f"the ranks on {place.nodes} nodes do not know where to meet: set MASTER_ADDR to the "
            "host of rank 0."
        )
    if port and not (port.isdecimal() and 0 < int(port) < 65_536):
        raise DistopsError(f"MASTER_PORT={port!r} is not a port: correct it or unset it.")
    job = "/".join(os.environ.get(name, "") for name in _JOB_IDS).strip("/") or str(os.getppid())
    return host, int(port) if port else _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]


def await_listener(host: str, port: int) -> None:
    """Poll for a short while. After that, the framework waits, and reports what is wrong."""
    started = time.monotonic()
    while (waited_s := time.monotonic() - started) < _EAGER_S:
        try:
            socket.create_connection((host, port), timeout=1).close()
        except OSError:
            time.sleep(0.003 + waited_s / 20)
        else:
            return
