#!/usr/bin/env bash
# Every host of a TPU pod, from outside. The code and distops have to be on each of them.
#   TPU_NAME=my-pod ZONE=us-central2-b launch/tpu_pod.sh train.py
set -euo pipefail
exec distops launch --tpu "${TPU_NAME:?}" --zone "${ZONE:?}" --max-restarts 3 --console-ranks 0 "$@"
