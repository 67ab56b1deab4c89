"""Saves under each layout and loads under each other: torch_checkpoints.py save|load LAYOUT..."""

import itertools
import sys

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch_meshes import Net, backward, spread

import distops
from distops import Checkpointer, DistopsError, PerRank

ACTION, LAYOUTS = sys.argv[1], sys.argv[2:]
torch.distributed.init_process_group("gloo")
rank, size = distops.world().rank, distops.world().size


def make(layout, seed):
    model = Net(seed) if layout == "plain" else spread(Net(seed), layout)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])
    return {"model": model, "opt": optimizer, "schedule": schedule}


def train(state):
    state["opt"].zero_grad()
    backward(state["model"])
    state["opt"].step()
    state["schedule"].step()
    return state


def values(state):
    tensors = list(state["model"].state_dict().values())
    for parameter in state["model"].parameters():
        tensors += state["opt"].state[parameter].values()
    return torch.cat(
        [(t.full_tensor() if isinstance(t, DTensor) else t).flatten() for t in tensors]
    )


if ACTION == "save":
    for layout in LAYOUTS:
        state = train(make(layout, seed=0))
        torch.save(values(state), f"{layout}-{rank}.pt")
        with Checkpointer(layout) as checkpoints:
            checkpoints.save(1, {**state, "mine": PerRank({"rank": rank, "t": torch.ones(rank)})})
            train(state)  # While the save is under way.

    with Checkpointer("odd") as checkpoints:
        for state, words in (
            ({"a": {"lr": rank}}, r"'a\.lr': rank 1 has 1.*PerRank"),
            ({"f": [print if rank == 1 else 0]}, r"'f\.0': a builtin_f.*on rank 1"),
        ):
            with pytest.raises(DistopsError, match=words):
                checkpoints.save(1, state)
        with pytest.raises(DistopsError, match="different steps"):
            checkpoints.save(rank, {})

        # A pipeline stage, with running statistics of its own; and a tensor that nobody marked.
        def stage(value):
            layer, norm = torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)
            layer.weight.data.fill_(value), norm.running_mean.fill_(value)
            model = torch.nn.ModuleDict({f"layer{rank}": layer, "norm": norm})
            return {
                "model": model,
                "opt": torch.optim.SGD(layer.parameters()),
                "t": torch.ones(2) * value,
            }

        checkpoints.save(2, stage(rank), metrics={"loss": distops.Mean(rank, weight=rank == 1)})
        state, step = checkpoints.restore(stage(9))
        model = state["model"]
        assert (
            model[f"layer{rank}"].weight[0, 0]
            == model.norm.running_mean[0]
            == state["t"][0]
            == rank
        )

for saved, layout in itertools.product(
    sys.argv[2:] if ACTION == "save" else ["fsdp_tp", "ddp"], LAYOUTS
):
    state = make(layout, seed=1)
    restored, step = Checkpointer(saved).restore({**state, "mine": PerRank(None)})
    assert torch.equal(values(state), torch.load(f"{saved}-0.pt")), (saved, layout)
    assert (step, restored["mine"].value["rank"], len(restored["mine"].value["t"])) == (
        1,
        rank,
        rank,
    )
    assert state["opt"].param_groups[0]["lr"] == pytest.approx(1e-4)
    assert train(state)["opt"].param_groups[0]["lr"] == pytest.approx(1e-5)
    assert distops.count_parameters(state["model"]).total == 235  # Still tied.
torch.distributed.destroy_process_group()
