#!/usr/bin/env bash
# Installs jitkv into .venv and runs the tests. Arguments go to pytest.
# For another torch:  TORCH_VERSION=2.14.1 VENV=/tmp/torch-2.14 ci/test.sh
source "$(dirname "$0")/common.sh"
install_jitkv test
find_rocm
# Two threads exercise the threaded kernels; idle ones must sleep, or they starve the other worker.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-2} OMP_WAIT_POLICY=passive
pytest -q -n "${WORKERS:-2}" --dist worksteal "$@"
