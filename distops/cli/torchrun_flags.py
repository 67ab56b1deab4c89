"""torchrun's conventions: two spellings, `PET_*` defaults, and the flags we cannot honour."""

import argparse
import os
from typing import Any, NamedTuple

from distops.core.errors import DistopsError


class Limit(NamedTuple):
    """A flag that is honoured only with the values that ask for what distops does anyway."""

    remedy: str
    accepted: tuple[str, ...] = ()
    short: str = ""
    is_switch: bool = False


_ONE_MACHINE = "distops launches on one machine, so leave it out or use torchrun"
_LOGS = "every rank is logged under --run-dir, and --console-ranks chooses what is shown"
LIMITS = {
    "nnodes": Limit(_ONE_MACHINE, ("1", "1:1")),
    "node-rank": Limit(_ONE_MACHINE, ("0",)),
    "rdzv-backend": Limit(_ONE_MACHINE, ("static",)),
    "rdzv-endpoint": Limit("use --master-addr and --master-port, or neither", ("",)),
    "rdzv-conf": Limit(_ONE_MACHINE, ("",)),
    "local-addr": Limit("use --master-addr"),
    "monitor-interval": Limit("a rank's end is noticed at once, so leave it out"),
    "start-method": Limit("use --preload to fork the ranks", ("spawn",)),
    "event-log-handler": Limit("events are in the run directory, under events/", ("null",)),
    "run-path": Limit("scripts already run as `python script.py` runs them", is_switch=True),
    "log-dir": Limit(_LOGS),
    "redirects": Limit(_LOGS, ("0",), "-r"),
    "tee": Limit(_LOGS, ("0", "3"), "-t"),
    "duplicate-stdout-filters": Limit(_LOGS, ("",)),
    "duplicate-stderr-filters": Limit(_LOGS, ("",)),
    "logs-specs": Limit(_LOGS, ("default",)),
    "numa-binding": Limit("bind ranks with numactl in a wrapper, under --no-python"),
    "virtual-local-rank": Limit("pick the device by LOCAL_RANK", is_switch=True),
}


def add_flag(parser: argparse.ArgumentParser, *names: str, **options: Any) -> None:
    """Add a flag with hyphens and with underscores, whose default is its `PET_*` variable."""
    long_names = [name for name in names if name.startswith("--")]
    variables = [_variable(name[2:]) for name in long_names]
    value = next((os.environ[name] for name in variables if name in os.environ), None)
    if value is not None:
        is_switch = options.get("action") == "store_true"
        options["default"] = value.strip() not in ("", "0") if is_switch else value
    action = parser.add_argument(*names, **options)
    underscored = [f"--{name[2:].replace('-', '_')}" for name in long_names if "-" in name[2:]]
    if underscored:
        hidden = {"dest": action.dest, "help": argparse.SUPPRESS, "default": argparse.SUPPRESS}
        parser.add_argument(*underscored, **dict(options, **hidden))


def add_limited_flags(parser: argparse.ArgumentParser) -> None:
    for name, limit in LIMITS.items():
        action = "store_true" if limit.is_switch else "store"
        names = filter(None, (f"--{name}", limit.short))
        add_flag(parser, *names, action=action, help=argparse.SUPPRESS)


def refuse_limited_flags(arguments: argparse.Namespace) -> None:
    for name, limit in LIMITS.items():
        value = getattr(arguments, name.replace("-", "_"))
        if value in (None, False, *limit.accepted):
            continue
        flag = f"--{name}" if limit.is_switch else f"--{name} {value}"
        source = f" (or {_variable(name)})" if _variable(name) in os.environ else ""
        raise DistopsError(f"torchrun's {flag}{source} is not supported: {limit.remedy}.")


def _variable(name: str) -> str:
    return f"PET_{name.replace('-', '_').upper()}"
