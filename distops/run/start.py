"""`init`: joins the job and opens its run."""

import os
import sys
from typing import Any

from distops.backends.choice import choose
from distops.backends.protocol import Backend
from distops.backends.sync import decide_on_main
from distops.core import probe, variables
from distops.core.errors import positive
from distops.core.logs import log_into
from distops.core.ranks import world
from distops.core.record import write_record
from distops.core.rundir import RunDir, StrPath
from distops.core.settings import to_settings
from distops.determinism.seeds import check_seed, seed_everything, use_deterministic_kernels
from distops.run.meter import Meter
from distops.run.run import Run
from distops.run.settings import compare_settings, record_config
from distops.trackers.writer import Trackers, make_trackers


def init(
    backend: str | None = None,
    *,
    run_dir: StrPath | None = None,
    seed: int | None = None,
    deterministic: bool = False,
    config: Any = None,
    trackers: Trackers = ("tensorboard",),
    log_every: int = 10,
) -> Run:
    """Collective. Join the process group or the JAX cluster, or adopt the one that exists.

    `backend` is "torch", "jax" or "single"; by default the launcher's, else the one framework that
    is imported. `seed` seeds every rank alike, so that models are built alike. `config` is recorded
    without its secrets. Metrics are merged every `log_every` steps.
    """
    if seed is not None:
        seed = check_seed("seed", seed)
    log_every = positive("log_every", log_every)
    sinks, settings = make_trackers(trackers), to_settings(config)
    probe.attach()
    chosen = choose(backend)
    if deterministic:
        use_deterministic_kernels()
    device = chosen.join()
    compare_settings(chosen, {"seed": seed, "log_every": log_every}, settings)
    directory = _open_directory(chosen, run_dir)
    log_into(directory)
    if config is not None and chosen.rank == 0:
        record_config(directory, settings)
    if seed is not None:
        seed_everything(seed)
    return Run(
        chosen, device, directory, seed, Meter(chosen, directory, sinks, settings, log_every)
    )


def _open_directory(backend: Backend, named: StrPath | None) -> RunDir:
    launchers = RunDir.choose(None, "") if variables.SUPERVISOR in os.environ else None
    if launchers and (named is None or RunDir(named).path == launchers.path):
        return launchers
    claimed: list[RunDir] = []

    def claim() -> str:
        claimed.append(RunDir.make(named, sys.argv[0], claim=True))
        place = world()
        write_record(claimed[0], sys.argv, backend=backend.name, size=place.size, nodes=place.nodes)
        return str(claimed[0].path)

    path = decide_on_main(backend, claim)
    return claimed[0] if claimed else RunDir(path)
