"""Checks `init` and the calls around it from inside each rank: joins.py FRAMEWORK."""

import random
import sys
import time
from pathlib import Path

import numpy as np

import distops

FRAMEWORK = sys.argv[1]
framework = __import__(FRAMEWORK)
place = distops.world()

with distops.main_first():  # Before any init.
    if place.is_main:
        time.sleep(0.3)  # The others would overtake it if they could.
        Path("download").write_text("whole")
    assert Path("download").read_text() == "whole"

with distops.init(seed=3) as run:
    assert run.world == place
    if FRAMEWORK == "torch":
        total = framework.ones(1, device=run.device)
        framework.distributed.all_reduce(total)
        assert total.item() == place.size
    else:
        assert framework.process_count() == place.size
        assert run.device in framework.local_devices()
    Path(f"arrived-{place.rank}").touch()
    distops.barrier()
    assert len(list(Path().glob("arrived-*"))) == place.size

    alike = np.random.rand()
    steps = [(step, run.step, random.random()) for step in run.steps(until=3)]
    assert [pair[:2] for pair in steps] == [(1, 1), (2, 2), (3, 3)]
    Path(f"result-{place.rank}").write_text(f"{alike} {steps[0][2]} {run.dir}")
