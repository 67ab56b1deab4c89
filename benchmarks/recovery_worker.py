"""DDP with steps of 50 ms: recovery_worker.py distops|dcp|bare SAVE_EVERY.

A pause stands for the accelerator's work, so that the steps are alike however busy the machine is.
"""

import itertools
import os
import sys
import time
from pathlib import Path

import torch

STYLE, SAVE_EVERY = sys.argv[1], int(sys.argv[2])
SAMPLES = torch.zeros(100_000, 16)


def build():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1000))
    return model, torch.optim.AdamW(model.parameters())


def train(model, optimizer, batch, step):
    optimizer.zero_grad()
    (loss := model(batch).mean()).backward()
    optimizer.step()
    time.sleep(0.048)
    if os.environ["RANK"] == "1":
        with open("steps", "a") as notes:
            notes.write(f"{step} {time.monotonic()} {os.getpid()}\n")
    return loss


def with_distops():
    import distops

    with distops.init(seed=0, save_every=SAVE_EVERY) as run:
        model, optimizer = build()
        data = run.loader(SAMPLES, batch_size=4, shuffle=True)
        state = run.restore({"model": model, "opt": optimizer})
        for batch in run.steps(data, until=10**9):
            run.log({"loss": distops.Mean(train(model, optimizer, batch, run.step), len(batch))})
            if run.should_save:
                run.save(state)


def without_distops():
    torch.distributed.init_process_group("gloo")
    model, optimizer = build()
    done, after_step = resume_with_dcp(model, optimizer) if STYLE == "dcp" else (0, lambda _: None)
    data = torch.utils.data.DataLoader(SAMPLES, batch_size=4, shuffle=True)
    for step, batch in zip(itertools.count(done + 1), data):
        train(model, optimizer, batch, step)
        after_step(step)


def resume_with_dcp(model, optimizer):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state():
        return dict(zip(("model", "opt"), get_state_dict(model, optimizer), strict=True))

    done = max((int(path.parent.name) for path in Path().glob("dcp/*/.metadata")), default=0)
    if done:
        dcp.load(loaded := state(), checkpoint_id=f"dcp/{done}")
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["opt"]
        )
    background, pending = torch.distributed.new_group(), []

    def after_step(step):
        if step % SAVE_EVERY == 0:
            while pending:
                pending.pop().result()
            pending.append(
                dcp.async_save(state(), checkpoint_id=f"dcp/{step}", process_group=background)
            )

    return done, after_step


with_distops() if STYLE == "distops" else without_distops()
