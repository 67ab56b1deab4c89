"""Starts one rank's process."""

import fcntl
import functools
import os
import resource
import subprocess
from contextlib import suppress

from distops.core import capture, variables
from distops.core.errors import DistopsError
from distops.launcher import prctl
from distops.launcher.console import STDERR, STDOUT
from distops.launcher.plan import RankPlan

PIPE_BYTES = 1 << 20

_USERS_FILE_LIMITS = resource.getrlimit(resource.RLIMIT_NOFILE)


def raise_file_limit() -> None:
    """The usual 1,024 open files would do for only 200 ranks. The ranks get the user's limit."""
    _, hard = _USERS_FILE_LIMITS
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def spawn(plan: RankPlan, supervisor_address: str) -> tuple[int, dict[int, int]]:
    """The pid, and the pipes that carry the rank's STDOUT and STDERR."""
    pipes: dict[int, tuple[int, int]] = {}
    try:
        for fd in (STDOUT, STDERR):
            pipes[fd] = _pipe()
        process = subprocess.Popen(
            plan.command,
            env={
                **os.environ,
                **plan.variables,
                variables.TERMINAL: "1" if os.isatty(STDERR) else "",
                variables.SUPERVISOR: supervisor_address,
                variables.STDERR_PIPE: capture.identify(pipes[STDERR][1]),
            },
            stdin=None if plan.rank == 0 else subprocess.DEVNULL,
            stdout=pipes[STDOUT][1],
            stderr=pipes[STDERR][1],
            close_fds=False,  # Ours close on exec; the shell's, as in `<(command)`, must not.
            start_new_session=True,
            preexec_fn=functools.partial(_prepare_child, os.getpid()),  # noqa: PLW1509
        )
    except OSError as error:
        raise DistopsError(
            f"cannot start {plan.command[0]!r} as rank {plan.rank} ({error.strerror}): check its "
            "#! line, and the limits that `ulimit -a` shows."
        ) from error
    finally:
        for _, write_end in pipes.values():
            os.close(write_end)
    process.returncode = 0  # The supervisor reaps its children itself; Popen must not.
    return process.pid, {fd: read_end for fd, (read_end, _) in pipes.items()}


def _prepare_child(supervisor: int) -> None:
    prctl.die_with(supervisor)
    resource.setrlimit(resource.RLIMIT_NOFILE, _USERS_FILE_LIMITS)


def _pipe() -> tuple[int, int]:
    read_end, write_end = os.pipe()
    os.set_blocking(read_end, False)
    with suppress(PermissionError):  # Past the user's quota, the usual size will do.
        fcntl.fcntl(read_end, fcntl.F_SETPIPE_SZ, PIPE_BYTES // 4)
    return read_end, write_end
