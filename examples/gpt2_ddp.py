"""Train a small GPT-2 with DDP.

distops launch -n 2 examples/gpt2_ddp.py [--text FILE] [--fail-at 40]
"""

import argparse
from pathlib import Path

import torch
from corpus import PADDING, VOCABULARY, load_rows
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel

import distops

log = distops.get_logger("gpt2")
LENGTH, BATCH_SIZE = 64, 16


def main(config: argparse.Namespace) -> None:
    with distops.init("torch", seed=0) as run:
        rows = torch.from_numpy(load_rows(config.text, LENGTH))
        shape = GPT2Config(
            vocab_size=VOCABULARY, n_positions=LENGTH, n_embd=96, n_layer=2, n_head=4,
            bos_token_id=PADDING, eos_token_id=PADDING, use_cache=False,
        )  # fmt: skip
        model = DistributedDataParallel(GPT2LMHeadModel(shape).to(run.device))
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

        for step in run.steps(until=config.steps):
            if step == config.fail_at and run.world.rank == run.world.size - 1:
                raise ValueError("corrupt sample in shard 17")
            batch = rows[torch.randint(len(rows), (BATCH_SIZE,))].to(run.device)
            logits, targets = model(batch[:, :-1]).logits, batch[:, 1:]
            loss = cross_entropy(logits.transpose(1, 2), targets, ignore_index=PADDING)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 10 == 0:
                log.info("step %d  loss %.3f", step, loss.item())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: the Python language reference")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--fail-at", type=int, help="the last rank raises at this step")
    main(parser.parse_args())
