#!/usr/bin/env bash
# The real torchrun under distops's logs, verdict and clean-up. Run it on each node:
#   NNODES=2 MASTER_ADDR=n1 DISTOPS_TOKEN=secret launch/torchrun.sh train.py
# With NNODES=1:4 the job goes on as nodes come and go, for as long as MASTER_ADDR stays.
set -euo pipefail
exec distops launch -n "${RANKS:-auto}" --nnodes "${NNODES:?}" --max-restarts 3 \
  --rdzv-backend c10d --rdzv-endpoint "${MASTER_ADDR:?}:29400" --rdzv-id "${JOB_ID:-train}" "$@"
