"""Train a small GPT with JAX and optax, with the batch sharded over all devices.

distops launch -n 2 --backend jax examples/gpt_jax.py [--text FILE] [--fail-at 40]
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from corpus import PADDING, VOCABULARY, load_rows
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import distops

log = distops.get_logger("gpt")
LENGTH, BATCH_SIZE, WIDTH = 64, 16, 96


class GPT(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(VOCABULARY, WIDTH)
        x = embed(tokens) + nn.Embed(LENGTH, WIDTH)(np.arange(tokens.shape[1]))
        for _ in range(2):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return embed.attend(nn.LayerNorm()(x))


model, optimizer = GPT(), optax.adamw(3e-3)


def new_state() -> dict:
    params = model.init(jax.random.key(0), np.zeros((1, LENGTH), np.int32))
    return {"params": params, "optimizer": optimizer.init(params)}


def mean_loss(params: dict, batch: jax.Array) -> jax.Array:
    logits, targets = model.apply(params, batch[:, :-1]), batch[:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return losses.mean(where=targets != PADDING)


@jax.jit(donate_argnums=0)
def train_step(state: dict, batch: jax.Array) -> tuple[dict, jax.Array]:
    loss, grads = jax.value_and_grad(mean_loss)(state["params"], batch)
    updates, moments = optimizer.update(grads, state["optimizer"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "optimizer": moments}, loss


def main(config: argparse.Namespace) -> None:
    with distops.init("jax", seed=0) as run:
        rows = load_rows(config.text, LENGTH)
        mesh = Mesh(jax.devices(), ("data",))
        by_row = NamedSharding(mesh, PartitionSpec("data"))
        state = jax.jit(new_state, out_shardings=NamedSharding(mesh, PartitionSpec()))()

        for step in run.steps(until=config.steps):
            if step == config.fail_at and run.world.rank == run.world.size - 1:
                raise ValueError("corrupt sample in shard 17")
            batch = rows[np.random.randint(len(rows), size=BATCH_SIZE)]
            state, loss = train_step(state, jax.make_array_from_process_local_data(by_row, batch))
            if step % 10 == 0:
                log.info("step %d  loss %.3f", step, loss)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: the Python language reference")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--fail-at", type=int, help="the last rank raises at this step")
    main(parser.parse_args())
