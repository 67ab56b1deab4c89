"""What can be learned from a framework that the script has already imported. Imports none.

The probe's thread calls these while the main thread may be halfway through an import, so every
attribute is looked up with a default.
"""

from __future__ import annotations

import sys
from types import FrameType

TYPE_CHECKING = False  # See `distops.core.boot`.
if TYPE_CHECKING:
    import signal
    from typing import Any
else:
    import _signal as signal

# Calls that return only once every rank has made them, as (end of file name, function).
_NEEDS_EVERY_RANK = (
    ("torch/distributed/distributed_c10d.py", "init_process_group"),
    ("jax/_src/distributed.py", "initialize"),
    ("jax/_src/xla_bridge.py", "make_cpu_client"),
    ("distops/backends/jax.py", "barrier"),
    ("distops/backends/jax.py", "all_reduce"),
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


def jax_platforms() -> dict[str, Any]:
    """The clients that JAX has started, by platform. Asking JAX itself would start them."""
    return getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", {})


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
    if _is_inside(frame, _NEEDS_EVERY_RANK):
        return True
    # Only on the CPU does an idle host prove that an unfinished computation is not running.
    backends = jax_platforms()
    if frame is None or jax_cluster() is None or set(backends) != {"cpu"}:
        return False
    try:
        return _is_calling_jax(frame) or not all(
            a.is_ready() for a in backends["cpu"].live_arrays()
        )
    except RuntimeError:
        return False  # An array was donated meanwhile, so the process is at work.


def _is_calling_jax(frame: FrameType) -> bool:
    """A small jitted function runs on the caller's thread, with no Python frame of its own."""
    import dis
    import inspect

    if frame.f_globals.get("__name__", "").startswith("jax."):
        return True
    earlier = [step for step in dis.get_instructions(frame.f_code) if step.offset <= frame.f_lasti]
    starts = [
        step.positions and (step.positions.lineno, step.positions.col_offset) for step in earlier
    ]
    # In `self.step(x)`, the call and the loads of `self` and `step` all start in one column.
    callee: Any = None
    for step, start in zip(earlier, starts, strict=True):
        if start != starts[-1] or not isinstance(step.argval, str):
            continue
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            callee = inspect.getattr_static(callee, step.argval, None)
        else:
            callee = {**frame.f_globals, **frame.f_locals}.get(step.argval)
        if callee is sys.modules["jax"] or type(callee).__module__.startswith(("jax.", "jaxlib.")):
            return True
    return False


def _is_inside(frame: FrameType | None, calls: tuple[tuple[str, str], ...]) -> bool:
    while frame is not None:
        code = frame.f_code
        if any(code.co_name == name and code.co_filename.endswith(file) for file, name in calls):
            return True
        frame = frame.f_back
    return False
