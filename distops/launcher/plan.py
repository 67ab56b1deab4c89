"""From a job to each rank's command and variables. Pure: nothing here touches the machine."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from distops.core import variables
from distops.core.rundir import RunDir
from distops.launcher.job import LOOPBACK, Job

_HASH_SEED = "0"  # Fixed, so that a rerun walks its sets in the same order too.
_BOOT = os.path.join(os.path.dirname(os.path.dirname(__file__)), "core", "boot")


class RankPlan(NamedTuple):
    rank: int
    command: tuple[str, ...]
    variables: dict[str, str]  # On top of the launcher's own environment.

    @property
    def script_arguments(self) -> tuple[str, ...]:
        """What would follow a plain `python`."""
        return self.command[3:]


def make_plan(
    job: Job,
    run_dir: RunDir,
    environ: Mapping[str, str],
    *,
    port: int,
    attempt: int,
    restarts: int = 0,
) -> list[RankPlan]:
    size = str(job.ranks)
    shared = {
        **{name: environ.get(name) or value for name, value in _defaults(job).items()},
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), size),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": job.role,
        "MASTER_ADDR": job.master_addr,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": job.run_id,
        "TORCHELASTIC_RESTART_COUNT": str(restarts),
        "TORCHELASTIC_MAX_RESTARTS": str(job.max_restarts),
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # Rank 0 hosts the store.
        variables.RUN_DIR: str(run_dir.path),
        variables.ATTEMPT: str(attempt),
        variables.BACKEND: job.backend or "",
    }
    if shared["PYTHONHASHSEED"] == "random":
        shared["PYTHONHASHSEED"] = _HASH_SEED
    if job.backend == "jax":
        shared |= _jax_variables(job, environ, port)
    return [
        RankPlan(
            rank,
            _command(job, rank),
            {
                **shared,
                **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
                "TORCHELASTIC_ERROR_FILE": str(run_dir.error_file(attempt, rank)),
                **_jax_devices(job, rank),
            },
        )
        for rank in range(job.ranks)
    ]


def _defaults(job: Job) -> dict[str, str]:
    """Variables that the user's own settings override."""
    defaults = {"PYTHONHASHSEED": _HASH_SEED, "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if job.ranks > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    if job.master_addr == LOOPBACK:
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if job.mode == "executable":
        defaults |= {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    return defaults


def _command(job: Job, rank: int) -> tuple[str, ...]:
    arguments = (word.replace("${local_rank}", str(rank)) for word in job.arguments)
    if job.mode == "executable":
        return (job.program, *arguments)
    target = ("-m", job.program) if job.mode == "module" else (job.program,)
    return (job.python, "-u", os.path.join(_BOOT, "start_rank.py"), *target, *arguments)


def _jax_variables(job: Job, environ: Mapping[str, str], port: int) -> dict[str, str]:
    host = f"[{job.master_addr}]" if ":" in job.master_addr else job.master_addr
    added = dict.fromkeys(
        ("JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS"), f"{host}:{port}"
    )
    if job.mode == "executable":
        added["PYTHONPATH"] = os.pathsep.join(filter(None, (_BOOT, environ.get("PYTHONPATH"))))
    return added


def _jax_devices(job: Job, rank: int) -> dict[str, str]:
    if job.backend != "jax" or not job.gpus:
        return {}
    share = max(job.gpus // job.ranks, 1)
    ids = ((rank * share + offset) % job.gpus for offset in range(share))
    return {"JAX_LOCAL_DEVICE_IDS": ",".join(map(str, ids))}
