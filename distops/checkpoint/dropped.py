"""Notices a caller that drops a restored state, and so would go on from the wrong values."""

import dis
from types import FrameType
from typing import Any

from distops.backends.transfer import mover_for, mover_of
from distops.checkpoint.containers import is_stateful, open_container
from distops.checkpoint.nodes import PerRank
from distops.core.logs import get_logger
from distops.core.ranks import world


def warn_if_dropped(state: Any, caller: FrameType) -> None:
    """Also where there is nothing to restore yet: the first start is the time to learn of it."""
    steps = dis.get_instructions(caller.f_code)
    following = next((step.opname for step in steps if step.offset > caller.f_lasti), "")
    if following == "POP_TOP" and world().is_main and _has_returned_array(state):
        get_logger("distops").warning(
            "%s:%s drops the restored state, but JAX and NumPy arrays come back only through it: "
            "assign the result, or a resume goes on with the values that they have now.",
            *(caller.f_code.co_filename, caller.f_lineno),
        )


def _has_returned_array(value: Any) -> bool:
    if isinstance(value, PerRank):
        return _has_returned_array(value.value)
    if (mover := mover_of(value)) is not None:
        return mover in (mover_for("jax"), mover_for("numpy"))
    container = None if is_stateful(value) else open_container(value)
    return container is not None and any(map(_has_returned_array, container.children.values()))
