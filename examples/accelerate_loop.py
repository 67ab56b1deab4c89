"""An Accelerate loop with distops's trackers and checkpoints. Run it again, and it goes on.

distops launch -n 2 examples/accelerate_loop.py [STEPS]
"""

import sys

import torch
from accelerate import Accelerator

import distops
from distops.integrations.accelerate import DistopsTracker

STEPS = int(sys.argv[1]) if sys.argv[1:] else 100

accelerator = Accelerator(cpu=not torch.cuda.is_available(), log_with=[DistopsTracker()])
accelerator.init_trackers("example", config={"steps": STEPS})
model = torch.nn.Linear(8, 1)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.05))

with distops.Checkpointer("runs/accelerate-checkpoints") as checkpoints:
    state, done = checkpoints.restore({"model": model, "optimizer": optimizer})
    for step in range(done + 1, STEPS + 1):
        distops.seed_everything(step, stream=accelerator.process_index)
        x = torch.randn(32, 8, device=accelerator.device)
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        if step % 10 == 0:
            accelerator.log(distops.reduce({"loss": loss}), step)
            checkpoints.save(step, state)
accelerator.end_training()
