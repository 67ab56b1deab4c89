"""An ordinary script, with no distops in it, whose rank 1 goes wrong: faulty.py FRAMEWORK FAULT."""

import atexit
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

FRAMEWORK, FAULT = sys.argv[1:3]
RANK, CULPRIT = int(os.environ["RANK"]), int(os.environ.get("CULPRIT", "1"))
FOR_EVER = 600


def join():
    if FRAMEWORK == "jax":
        import jax
        from jax.experimental.multihost_utils import process_allgather

        jax.distributed.initialize()
        return lambda: process_allgather(RANK)
    import torch

    torch.distributed.init_process_group("gloo")
    return lambda: torch.distributed.all_reduce(torch.ones(1))


def start_helpers():
    subprocess.run(["sh", "-c", f"trap '' TERM; setsid sleep {FOR_EVER} &"], check=True)
    if FRAMEWORK == "torch":
        from torch.utils.data import DataLoader

        return iter(DataLoader(range(10**6), num_workers=1))
    return None


def go_wrong():
    if FAULT == "thread":
        threading.Thread(target=time.sleep, args=(FOR_EVER,)).start()
    elif FAULT == "atexit":
        atexit.register(time.sleep, FOR_EVER)
    elif FAULT in ("sigkill", "helpers"):
        os.kill(os.getpid(), signal.SIGKILL)
    elif FAULT == "segfault":
        ctypes.string_at(0)
    elif FAULT == "hang":
        time.sleep(FOR_EVER)
    elif FAULT.startswith("exit"):
        sys.exit(int(FAULT.removeprefix("exit")))
    raise ValueError(f"corrupt sample {16 + 1}")


if FAULT == "absent" and RANK == CULPRIT:
    sys.exit(0)
collective = join()
if FAULT == "deaf":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if FAULT == "helpers":
    helpers = start_helpers()
collective()
collective()
try:
    if RANK == CULPRIT:
        go_wrong()
    if FAULT == "deaf":
        time.sleep(FOR_EVER)
    while True:
        collective()
finally:
    if FAULT == "slow_finally":
        sys.modules["torch"].distributed.destroy_process_group()
        time.sleep(FOR_EVER if RANK == CULPRIT else 0)
