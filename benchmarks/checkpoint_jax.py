"""One process of the comparison with Orbax, on arrays of GPT-2's shapes, sharded by columns."""

import itertools
from pathlib import Path

import jax
import orbax.checkpoint as orbax
from report import blocked_and_durable, compare, in_turns

import distops

jax.distributed.initialize()
BLOCK = [(768, 2304), (768, 768), (768, 3072), (3072, 768), (2304,), (3072,), *[(768,)] * 6]
SHAPES = [(50257, 768), (1024, 768), (768,), (768,), *BLOCK * 12]
mesh = jax.sharding.Mesh(jax.devices(), ("all",))


def random_array(shape):
    sharding = jax.NamedSharding(mesh, jax.P(*[None] * (len(shape) - 1), "all"))
    return jax.jit(jax.random.uniform, static_argnums=1, out_shardings=sharding)(
        jax.random.key(0), shape
    )


STATE = {part: [random_array(shape) for shape in SHAPES] for part in ("params", "mu", "nu")}
numbers = itertools.count(1)
ours = distops.Checkpointer("ours", keep=None)
theirs = orbax.AsyncCheckpointer(orbax.PyTreeCheckpointHandler(use_compression=False))


def save_ours():
    ours.save(next(numbers), STATE)
    return ours.wait


def save_orbax():
    theirs.save(Path(f"orbax-{next(numbers)}").resolve(), STATE)
    return theirs.wait_until_finished


jax.block_until_ready(STATE)
in_turns(blocked_and_durable, save_ours, save_orbax, rounds=1)
mine, other = (
    list(zip(*s, strict=True)) for s in in_turns(blocked_and_durable, save_ours, save_orbax)
)
compare("jax: blocked", mine[0], other[0], peer="Orbax", unit="s")
compare("jax: durable", mine[1], other[1], peer="Orbax", unit="s", target=2.5)
theirs.close()
