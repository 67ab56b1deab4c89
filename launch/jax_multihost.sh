#!/usr/bin/env bash
# JAX, with one process for all of a host's devices. Run it on each host:
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=n1 DISTOPS_TOKEN=secret launch/jax_multihost.sh train.py
# Or from one terminal: distops launch --backend jax --hosts n1,n2 train.py
set -euo pipefail
exec distops launch --backend jax -n "${RANKS:-1}" \
  --nnodes "${NNODES:?}" --node-rank "${NODE_RANK:?}" --master-addr "${MASTER_ADDR:?}" "$@"
