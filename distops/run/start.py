"""`init`: joins the job and opens its run."""

import os
import sys

from distops.backends.choice import choose
from distops.backends.protocol import Backend
from distops.backends.sync import decide_on_main
from distops.core import probe, variables
from distops.core.logs import log_into
from distops.core.ranks import world
from distops.core.record import write_record
from distops.core.rundir import RunDir, StrPath
from distops.determinism.seeds import check_seed, seed_everything, use_deterministic_kernels
from distops.run.run import Run


def init(
    backend: str | None = None,
    *,
    run_dir: StrPath | None = None,
    seed: int | None = None,
    deterministic: bool = False,
) -> Run:
    """Collective. Join the process group or the JAX cluster, or adopt the one that exists.

    `backend` is "torch", "jax" or "single"; by default the launcher's, else the one framework that
    is imported. `seed` seeds every rank alike, so that models are built alike.
    """
    if seed is not None:
        seed = check_seed("seed", seed)
    probe.attach()
    chosen = choose(backend)
    if deterministic:
        use_deterministic_kernels()
    device = chosen.join()
    directory = _open_directory(chosen, run_dir)
    log_into(directory)
    if seed is not None:
        seed_everything(seed)
    return Run(chosen, device, directory, seed)


def _open_directory(backend: Backend, named: StrPath | None) -> RunDir:
    launchers = RunDir.choose(None, "") if variables.SUPERVISOR in os.environ else None
    if launchers and (named is None or RunDir(named).path == launchers.path):
        return launchers
    claimed: list[RunDir] = []

    def claim() -> str:
        claimed.append(RunDir.claim(named, sys.argv[0]))
        place = world()
        write_record(claimed[0], sys.argv, backend=backend.name, size=place.size, nodes=place.nodes)
        return str(claimed[0].path)

    path = decide_on_main(backend, claim)
    return claimed[0] if claimed else RunDir(path)
