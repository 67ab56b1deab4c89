"""JAX: `jax.distributed` for the training, and its coordination service for host data."""

import itertools
import os
from typing import Any

import jax

from distops.backends.protocol import BARRIER_TIMEOUT_S, check_world
from distops.core import frameworks
from distops.core.errors import DistopsError
from distops.core.ranks import World, world
from distops.core.rendezvous import meeting_point

_TIMEOUT_MS = BARRIER_TIMEOUT_S * 1000
_REMEDY = "launch with --backend jax, and call jax.distributed.initialize() without arguments."


class JaxBackend:
    name = "jax"

    def __init__(self) -> None:
        place = world()
        if place.size > 1 and not jax.distributed.is_initialized():
            _initialize(place)
        if (cluster := frameworks.jax_cluster()) is not None:
            check_world("JAX", cluster.process_id, cluster.num_processes, _REMEDY)
        self.rank, self.size = place.rank, place.size
        self._calls = itertools.count()

    def join(self) -> Any:
        # Not `jax.process_index()`, which on a TPU pod follows the wiring and not the launcher.
        check_world("JAX", self.rank, jax.process_count(), _REMEDY)
        return jax.local_devices()[0]

    def leave(self) -> None:
        """JAX leaves at exit, and cannot join again before that."""

    def barrier(self) -> None:
        if self.size > 1:
            _client().wait_at_barrier(f"distops/{next(self._calls)}", _TIMEOUT_MS)

    def all_gather(self, data: bytes) -> list[bytes]:
        if self.size == 1:
            return [data]
        client, folder = _client(), f"distops/{next(self._calls)}"
        # The client mishandles values shorter than two bytes.
        client.key_value_set_bytes(f"{folder}/{self.rank}", b"::" + data)
        self.barrier()
        entries = dict(client.key_value_dir_get_bytes(folder))
        self.barrier()
        client.key_value_delete(f"{folder}/{self.rank}")
        return [entries[f"{folder}/{rank}"][2:] for rank in range(self.size)]


def _client() -> Any:
    if (cluster := frameworks.jax_cluster()) is None:
        raise DistopsError(
            "this process has left its JAX cluster: make collective calls before "
            "jax.distributed.shutdown()."
        )
    return cluster.client


def _initialize(place: World) -> None:
    address = os.environ.get("JAX_COORDINATOR_ADDRESS")
    if not address:
        host, port = meeting_point(place)
        # torchrun's own store is listening on that port.
        port += os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    shares_gpus = place.local_size > 1 and "JAX_LOCAL_DEVICE_IDS" not in os.environ
    try:
        jax.distributed.initialize(
            address,
            num_processes=place.size,
            process_id=place.rank,
            local_device_ids=[place.local_rank] if shares_gpus else None,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address if place.nodes == 1 else None,
            shutdown_timeout_seconds=BARRIER_TIMEOUT_S,  # One rank may go on alone, to export.
        )
    except RuntimeError as error:
        if "before any JAX calls" not in str(error):
            raise
        raise DistopsError(
            f"JAX has already started as a single process, but the launcher started {place.size}: "
            "call distops.init() before anything that makes an array or lists devices."
        ) from error
