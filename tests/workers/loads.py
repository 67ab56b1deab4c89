"""Checks loaders and data parallelism from inside each of 3 ranks."""

import numpy as np
import pytest
import torch

import distops
from distops import Mean, Sum, reduce


class Augmented:
    def __len__(self):
        return 14

    def __getitem__(self, index):
        return index, np.random.rand() + torch.rand(1, dtype=torch.float64).item()


with distops.init(seed=0, trackers=(), run_dir="first") as run:
    rank = run.world.rank
    loader = run.loader(
        Augmented(), batch_size=4, remainder="uneven", name="eval", num_workers=rank
    )
    values = [value for _, batch in loader for value in batch.tolist()]
    total = reduce({"mean": Mean(np.mean(values), len(values)), "n": Sum(len(values))})
    if rank == 0:
        print("evaluation", total["n"], f"{total['mean']:.12f}")
    assert len({*values, *(value for _, batch in loader for value in batch.tolist())}) == 2 * len(
        values
    )
    if run.world.size > 1:
        with pytest.raises(distops.DistopsError, match="one batch more"):
            next(run.steps(loader))
    # The rank with the shortest stream ends the loop for all.
    seen = [(item, run.should_save) for item in run.steps(iter(range(2 + rank)))]
    assert seen == [(0, False), (1, True)]

if run.world.size > 1:
    with distops.init(seed=0, trackers=(), run_dir="second") as run:
        run.set_data_parallel(rank // 2, 2)
        for batch in run.steps(run.loader(range(8), batch_size=2)):
            assert batch[0] == 4 * run.step - 4 + 2 * (rank // 2)
            draws = reduce({str(rank): torch.rand(1)})
            assert draws["0"] == draws["1"] != draws["2"]
            run.log({"samples": Sum(2), **({"last_stage": Sum(2)} if rank else {})})
        with pytest.raises(distops.DistopsError, match="before the first"):
            run.set_data_parallel(0, 1)
    distops.barrier()
    curves = distops.read_metrics("second")
    assert curves["samples"] == curves["last_stage"] == [(2, 8)]
