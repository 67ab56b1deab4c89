"""An ordinary torchrun script that takes only the logger and `teardown` from distops.

torchrun --nproc-per-node 2 examples/existing_script.py [STEP_TO_FAIL_AT]
"""

import sys

import torch
import torch.distributed as dist

import distops

log = distops.get_logger(__name__)


def train(fail_at: int | None) -> None:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(1, 101):
        if step == fail_at and dist.get_rank() == 1:
            raise ValueError("corrupt sample in shard 17")
        x = torch.randn(32, 8)
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            log.info("step %d loss %.4f", step, loss.item())  # On the console only from rank 0.
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        train(int(sys.argv[1]) if sys.argv[1:] else None)
    except Exception as error:
        distops.teardown(error)  # Ends every rank, with this one as the cause.
