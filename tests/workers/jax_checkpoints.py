"""Saves a Flax state under each sharding and loads it under each other. 2 devices a process."""

import itertools
import sys

import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax import NamedSharding, P

from distops import Checkpointer

jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize()
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (-1, 2)), ("x", "y"))
SPECS = {"both": P("x", "y"), "columns": P(None, ("x", "y")), "rows": P("y"), "copied": P()}
OPTIMIZER = optax.adam(0.1)


def make(spec, seed):
    def build():
        weight = jax.random.normal(jax.random.key(seed), (12, 24), "bfloat16")
        train = TrainState.create(apply_fn=None, params={"w": weight}, tx=OPTIMIZER)
        keys = jax.random.split(jax.random.key(seed, impl="rbg"), (12, 24))
        return {"train": train.apply_gradients(grads={"w": weight}), "keys": keys}

    shapes = jax.eval_shape(build)
    shardings = jax.tree.map(lambda leaf: NamedSharding(mesh, spec if leaf.ndim else P()), shapes)
    return jax.jit(build, out_shardings=shardings)()


def leaves(state):
    return jax.tree.leaves({**state, "keys": jax.random.key_data(state["keys"])})


def is_as_saved(state):
    pairs = zip(leaves(state), wanted, strict=True)
    return all(
        np.asarray(shard.data).tobytes() == whole[shard.index].tobytes()
        for leaf, whole in pairs
        for shard in leaf.addressable_shards
    )


wanted = list(map(np.asarray, leaves(make(P(), 0))))
for name, spec in SPECS.items() if sys.argv[1] == "save" else ():
    with Checkpointer(name) as checkpoints:
        state = make(spec, 0)
        checkpoints.save(1, state)
        jax.tree.map(lambda leaf: leaf.delete(), state)  # As donation does.

targets = {name: make(spec, 1) for name, spec in SPECS.items()}
assert not is_as_saved(targets["both"])
for number, (saved, name) in enumerate(itertools.product(SPECS, SPECS)):
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), targets[name]
    )
    state, _ = Checkpointer(saved).restore(shapes if number % 3 else targets[name])
    assert isinstance(state["train"], TrainState)
    assert is_as_saved(state), (saved, name)
    assert state["train"].params["w"].sharding == targets[name]["train"].params["w"].sharding
    assert state["keys"].dtype == targets[name]["keys"].dtype
