"""Notices a training library that takes each rank for a job of its own. Imports none."""

from __future__ import annotations

import sys
from types import FrameType

ACCELERATE = (
    "pass use_cpu=True to TrainingArguments or cpu=True to Accelerator, or set ACCELERATE_USE_CPU=1"
)
LIGHTNING = "give the Trainer or Fabric devices= the ranks on a node, and num_nodes= the nodes"


def describe(size: int | str, library: str, remedy: str) -> str:
    return f"{library} runs {size} separate jobs, which share no gradients: {remedy}."


def find(size: int | str, frame: FrameType | None, *, has_joined: bool) -> str | None:
    """From the probe's thread, given the script's frame."""
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    if getattr(state, "_shared_state", {}).get("num_processes") == 1:
        return describe(size, "Accelerate (or Trainer)", ACCELERATE)
    if has_joined or not ("lightning" in sys.modules or "pytorch_lightning" in sys.modules):
        return None
    while frame is not None:
        is_script = frame.f_globals.get("__name__") == "__main__"
        values = list(frame.f_locals.values()) if is_script else []
        if "SingleDeviceStrategy" in map(_strategy_of, values):
            return describe(size, "Lightning", LIGHTNING)
        frame = frame.f_back
    return None


def _strategy_of(value: object) -> str:
    if not type(value).__module__.startswith(("lightning", "pytorch_lightning")):
        return ""
    holder = getattr(value, "__dict__", {})
    connector = holder.get("_connector") or holder.get("_accelerator_connector")
    return type(getattr(connector, "strategy", None)).__name__
