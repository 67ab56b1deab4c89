"""Checks norms and model statistics from inside each of 2 processes with 2 devices."""

import jax
import numpy as np
import pytest
from jax import NamedSharding, P

import distops

jax.config.update("jax_num_cpu_devices", 2)
with distops.init(trackers=()) as run:
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
    specs = {"rows": P("x"), "columns": P(None, "y"), "both": P("x", "y"), "copied": P()}
    whole = {name: np.random.default_rng(0).normal(size=(512, 64)).astype("f4") for name in specs}
    tree = {
        name: jax.make_array_from_callback(
            (512, 64), NamedSharding(mesh, spec), whole[name].__getitem__
        )
        for name, spec in specs.items()
    }
    wanted = np.linalg.norm(np.array(list(whole.values()), float))
    assert float(distops.grad_norm(tree)) == pytest.approx(wanted, rel=1e-5)
    assert float(jax.jit(distops.grad_norm)(tree)) == pytest.approx(wanted, rel=1e-5)
    by_hand = jax.shard_map(
        lambda part: distops.grad_norm(part, group="x"), mesh=mesh, in_specs=P("x"), out_specs=P()
    )
    assert float(by_hand(tree["rows"])) == pytest.approx(wanted / 2, rel=1e-5)

    assert distops.count_parameters(tree).total == 4 * 512 * 64
    stats = distops.reduce(distops.weight_stats(tree))
    for name, values in whole.items():
        counts = np.histogram(values.astype(float), 64)[0]
        assert stats[f"weights/{name}/histogram"].counts.tolist() == counts.tolist(), name
        assert stats[f"weights/{name}/std"] == pytest.approx(values.std())
