"""Logging, reduction and the gradient norm beside their peers, in turns."""

import subprocess
import sys
import tempfile
import time

import psutil
import torch
from report import compare, in_turns, limit, timed

import distops

SCALARS = {f"metric_{n}": n / 7 for n in range(20)}


def logging_us(open_writer, steps, pause_s):
    """What a step costs the training thread, with the flush at the end shared out."""
    with tempfile.TemporaryDirectory() as folder:
        log, close = open_writer(folder)
        time.sleep(0.5)
        spent = 0.0
        for step in range(steps):
            start = time.perf_counter()
            log(step)
            spent += time.perf_counter() - start
            if pause_s:
                time.sleep(pause_s)
        return 1e6 * (spent + timed(close)) / steps


def our_writer(folder):
    writer = distops.Writer(folder)
    return lambda step: writer.log(SCALARS, step), writer.close


def their_writer(folder):
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(folder, max_queue=10**6)  # With the default of 10 it blocks.

    def log(step):
        for name, value in SCALARS.items():
            writer.add_scalar(name, value, step)

    return log, writer.close


def compare_logging():
    for what, *pace in (("in a tight loop", 3000, 0), ("10 ms apart", 1000, 0.01)):
        samples = in_turns(
            lambda writer, pace=pace: logging_us(writer, *pace), our_writer, their_writer
        )
        compare(f"20 scalars {what}", *samples, peer="SummaryWriter", unit="us", target=10)


def compare_reduction():
    """Runs on each of 2 ranks."""
    from lightning.pytorch.strategies import DDPStrategy
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection

    torch.distributed.init_process_group("gloo")
    tensors = {name: torch.tensor(value) for name, value in SCALARS.items()}
    results, strategy = _ResultCollection(training=True), DDPStrategy()

    def lightning():
        # What `self.log(..., sync_dist=True)` calls, without the Trainer around it.
        for name, value in tensors.items():
            options = {"on_step": True, "on_epoch": False, "batch_size": 1}
            results.log(
                "training_step",
                name,
                value,
                sync_dist=True,
                sync_dist_fn=strategy.reduce,
                **options,
            )
        return results.metrics(on_step=True)

    def cost_ms(reduce):
        reduce()
        return 1000 * timed(lambda: [reduce() for _ in range(100)]) / 100

    samples = in_turns(cost_ms, lambda: distops.reduce(tensors), lightning, rounds=9)
    if distops.world().is_main:
        compare("reducing 20 scalars", *samples, peer="Lightning", unit="ms", target=10)
    torch.distributed.destroy_process_group()


def compare_norms():
    from transformers import GPT2Config, GPT2Model

    with torch.device("meta"):
        shapes = [parameter.shape for parameter in GPT2Model(GPT2Config()).parameters()]
    for what, sizes, target in (
        ("GPT-2", shapes, 1),
        ("2,000 small tensors", [(32, 32)] * 2000, 2),
    ):
        grads = [torch.randn(size) for size in sizes]
        ours, looped, fused = in_turns(
            lambda norm: 1000 * timed(norm),
            lambda grads=grads: distops.grad_norm(grads),
            lambda grads=grads: torch.nn.utils.get_total_norm(grads, foreach=False),
            lambda grads=grads: torch.nn.utils.get_total_norm(grads, foreach=True),
            rounds=31,
        )
        theirs = min(looped, fused, key=sum)
        compare(f"grad_norm, {what}", ours, theirs, peer="get_total_norm", unit="ms", target=target)


def memory_growth():
    with tempfile.TemporaryDirectory() as folder, distops.quiet():
        with distops.init("single", run_dir=folder) as run:
            for step in run.steps(until=1_000_000):
                run.log(SCALARS)
                if step == 100_000:
                    early = psutil.Process().memory_info().rss
            growth = psutil.Process().memory_info().rss - early
        limit("memory gained from step 100,000 to 1,000,000", [growth / 1e6], unit="MB", at_most=5)


if __name__ == "__main__":
    if distops.world().size > 1:
        compare_reduction()
    else:
        compare_logging()
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run(
                ["distops", "launch", "-n", "2", "--run-dir", scratch, sys.argv[0]], check=True
            )
        compare_norms()
        memory_growth()
