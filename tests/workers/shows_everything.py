"""A run with all that a report shows, and text that a careless page would run."""

import sys
import time

import numpy as np
import torch

import distops

TRAP = "</pre></title><script>document.title='ran'</script><img src=x onerror=alert(1)> $\\frac{"

with distops.init(seed=0, config={TRAP: TRAP, "api_key": "hunter2"}, save_every=20) as run:
    model = torch.nn.Linear(2, 2)
    run.log_model(model)
    state = run.restore({"model": model})
    print("login --password hunter2", {"hf_token": "hunter2"}, "https://me:hunter2@x", sys.argv[1:])
    for step in run.steps(until=60):
        time.sleep(0.01)
        if (step, run.world.rank, run.world.attempt) == (35, 1, 0):
            raise ValueError(TRAP)
        run.log({"loss": 1 / step, "grad_norm": np.nan if step == 50 else 1.0, TRAP: step})
        run.log({"accuracy": distops.Breakdown({"cat": 0.9, TRAP: 0.2}), "note": TRAP})
        run.log({"sample": distops.Image(np.eye(8)), "weights": distops.Histogram(model.weight)})
        if run.should_save:
            run.save(state)
