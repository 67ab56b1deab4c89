"""What can be learned from a framework that the script has already imported. Imports none.

The probe's thread calls these while the main thread may be halfway through an import, so every
attribute is looked up with a default.
"""

import re
import signal
import sys
from types import FrameType
from typing import Any

# Each alternative names a transport, so that a reset download is not taken for a lost rank.
LOST_PEER = re.compile(
    r"gloo.{0,300}(?:by peer|Connection (?:reset|closed|refused)|Broken pipe|Socket (?:unexpectedly"
    r" )?closed|Read error|Timed out waiting|Application timeout caused pair closure)"
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted"
    r"|DistNetworkError|DistStoreError|failed to recv, got 0 bytes"
    r"|JAX distributed service detected fatal errors|from coordination service"
    r"|CoordinationService/|Gloo context initialization failed",
    re.IGNORECASE,
)

# Calls that return only once every rank has made them, as (end of file name, function).
_NEEDS_EVERY_RANK = (
    ("torch/distributed/distributed_c10d.py", "init_process_group"),
    ("jax/_src/distributed.py", "initialize"),
    ("jax/_src/xla_bridge.py", "make_cpu_client"),
    ("distops/backends/jax.py", "barrier"),
    ("distops/backends/jax.py", "all_gather"),
)
_JAX_EXIT_BARRIER = (("jax/_src/distributed.py", "shutdown"),)


def torch_group() -> Any:
    """torch's default process group, or None."""
    group = getattr(sys.modules.get("torch.distributed"), "group", None)
    return getattr(group, "WORLD", None)


def jax_cluster() -> Any:
    """JAX's private record of the cluster that it has joined, or None.

    `jax.process_index()` is public, but it starts the devices.
    """
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return state if getattr(state, "client", None) is not None else None


def joined_as() -> tuple[int, int] | None:
    """The rank and size that a framework has joined with."""
    if (group := torch_group()) is not None:
        return group.rank(), group.size()
    if (cluster := jax_cluster()) is not None:
        return cluster.process_id, cluster.num_processes
    return None


def swallows_sigterm() -> bool:
    """JAX takes SIGTERM as a notice of preemption and carries on, unless the script handles it."""
    taken = getattr(jax_cluster(), "preemption_sync_manager", None) is not None
    return taken and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def is_leaving(frame: FrameType | None) -> bool:
    """A JAX process that is done does not exit: it waits for the others at a barrier."""
    return _is_inside(frame, _JAX_EXIT_BARRIER)


def waits_for_peers(frame: FrameType | None) -> bool:
    """Whether a process, given that it uses no CPU, must be waiting for another rank."""
    return _is_inside(frame, _NEEDS_EVERY_RANK) or _has_unfinished_cpu_arrays()


def _has_unfinished_cpu_arrays() -> bool:
    # Only on the CPU does an idle host prove that an unfinished computation is not running.
    backends = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", {})
    if jax_cluster() is None or "cpu" not in backends:
        return False
    try:
        return any(not array.is_ready() for array in backends["cpu"].live_arrays())
    except RuntimeError:
        return False  # An array was donated meanwhile, so the process is at work.


def _is_inside(frame: FrameType | None, calls: tuple[tuple[str, str], ...]) -> bool:
    while frame is not None:
        code = frame.f_code
        if any(code.co_name == name and code.co_filename.endswith(file) for file, name in calls):
            return True
        frame = frame.f_back
    return False
