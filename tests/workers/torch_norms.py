"""Checks norms and model statistics from inside each of 4 ranks."""

import numpy as np
import pytest
import torch
from torch_meshes import LAYOUTS, Net, backward, spread

import distops


def norm(parameters):
    return torch.cat([p.grad.double().flatten() for p in parameters]).norm().item()


with distops.init(trackers=()) as run:
    whole = backward(Net())
    for layout in LAYOUTS:
        model = backward(spread(Net(), layout))
        found = distops.grad_norm(model)
        assert found.shape == ()
        assert found.item() == pytest.approx(norm(whole.parameters()), rel=1e-5), layout
        assert distops.grad_norm(p.grad for p in model.parameters()) == found
        assert distops.count_parameters(model) == (235, 235)
        stats = distops.reduce(distops.weight_stats(model))
        for name, weight in whole.named_parameters():
            values = weight.detach().double().numpy()
            assert stats[f"weights/{name}/mean"] == pytest.approx(values.mean()), (layout, name)
            assert stats[f"weights/{name}/std"] == pytest.approx(values.std(), abs=1e-7)
            assert stats[f"weights/{name}/histogram"].counts.sum() == values.size, (layout, name)
        counts = np.histogram(whole.up.weight.detach().double(), 64)[0]
        assert stats["weights/up.weight/histogram"].counts.tolist() == counts.tolist()

    stage = list(whole.parameters())[run.world.rank :: 3] if run.world.rank < 3 else []
    found = distops.grad_norm(stage, group=torch.distributed.group.WORLD)
    assert found.item() == pytest.approx(norm(whole.parameters()), rel=1e-5)
    run.log_model(model)
