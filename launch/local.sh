#!/usr/bin/env bash
# One rank for each GPU of this machine (or each core, without one). Copy it and edit it.
#   launch/local.sh train.py --lr 3e-4
set -euo pipefail
exec distops launch -n "${RANKS:-auto}" --console-ranks 0 "$@"
