"""Ranks that run collectives until the file `fail` appears, when rank 2 fails."""

import os
import signal
import sys
import time
from pathlib import Path

framework, fault = sys.argv[1:]
if framework == "jax":
    import jax
    from jax.experimental.multihost_utils import process_allgather

    jax.distributed.initialize()
else:
    import torch

    torch.distributed.init_process_group("gloo")

while True:
    process_allgather(1) if framework == "jax" else torch.distributed.all_reduce(torch.ones(1))
    Path(f"ready-{os.getpid()}").touch()
    time.sleep(0.05)
    if os.environ["RANK"] == "2" and Path("fail").exists():
        Path("failed-at").write_text(repr(time.monotonic()))
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise SystemExit(0) if fault == "leave" else ValueError("corrupt sample")
