"""An ordinary script, with no distops in it, whose rank 1 goes wrong: faulty.py FRAMEWORK FAULT."""

import atexit
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np

FRAMEWORK, FAULT = sys.argv[1:3]
RANK, CULPRIT = int(os.environ["RANK"]), int(os.environ.get("CULPRIT", "1"))
FOR_EVER = 600


def join():
    if FRAMEWORK == "jax":
        import jax

        jax.distributed.initialize()
        mesh = jax.sharding.Mesh(jax.devices(), ("all",))
        by_rank, total = jax.NamedSharding(mesh, jax.P("all")), jax.jit(lambda x: (x * x).sum())
        # JAX runs a small computation at once, and a large one in the background.
        ones = np.ones(1 if FAULT == "exit0" else 100_000, np.float32)
        return lambda: float(total(jax.make_array_from_process_local_data(by_rank, ones)))
    import torch

    torch.distributed.init_process_group("gloo")
    zero = torch.zeros(1)
    alone = zero._use_count()

    def all_reduce():
        torch.distributed.all_reduce(zero)
        while zero._use_count() > alone:  # gloo aborts if it lets go of it as Python unloads.
            time.sleep(0.001)

    return all_reduce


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
    elif FAULT == "return":
        return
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
    while RANK != CULPRIT:
        collective()
finally:
    if FAULT == "slow_finally":
        sys.modules["torch"].distributed.destroy_process_group()
        time.sleep(FOR_EVER if RANK == CULPRIT else 0)
