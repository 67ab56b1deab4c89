"""Notices a training library that takes each rank for a job of its own. Imports none."""

from __future__ import annotations

import sys
from types import FrameType

ACCELERATE = (
    "pass use_cpu=True to TrainingArguments or cpu=True to Accelerator, or set ACCELERATE_USE_CPU=1"
)
LIGHTNING = "give the Trainer or Fabric devices= the ranks on a node, and num_nodes= the nodes"
# As (module, function). Lightning gets there only after its ranks have joined, if they ever do.
_WORK = (("fit_loop", "advance"), ("fabric", "backward"), ("wrappers", "step"))


def describe(size: int | str, library: str, remedy: str) -> str:
    return f"{library} runs {size} separate jobs, which share no gradients: {remedy}."


def find(size: int | str, frame: FrameType | None, *, has_joined: bool) -> str | None:
    """From the probe's thread, given the script's frame."""
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    if getattr(state, "_shared_state", {}).get("num_processes") == 1:
        return describe(size, "Accelerate (or Trainer)", ACCELERATE)
    if has_joined or not ("lightning" in sys.modules or "pytorch_lightning" in sys.modules):
        return None
    # Reading a function's locals would keep them alive, so a Trainer there is known by its work.
    values = list(vars(sys.modules["__main__"]).values())
    if "SingleDeviceStrategy" in map(_strategy_of, values) or _is_lightning_at_work(frame):
        return describe(size, "Lightning", LIGHTNING)
    return None


def _is_lightning_at_work(frame: FrameType | None) -> bool:
    if "torch_xla" in sys.modules:  # Its ranks join no process group.
        return False
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if "lightning" in module and (module.rpartition(".")[2], frame.f_code.co_name) in _WORK:
            return True
        frame = frame.f_back
    return False


def _strategy_of(value: object) -> str:
    if not type(value).__module__.startswith(("lightning", "pytorch_lightning")):
        return ""
    holder = getattr(value, "__dict__", {})
    connector = holder.get("_connector") or holder.get("_accelerator_connector")
    return type(getattr(connector, "strategy", None)).__name__
