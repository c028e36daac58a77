#!/usr/bin/env bash
# Installs jitkv into .venv and runs the tests. Arguments go to pytest.
# For another torch:  TORCH_VERSION=2.14.1 VENV=/tmp/torch-2.14 ci/test.sh
source "$(dirname "$0")/common.sh"
install_jitkv test
find_rocm
OMP_NUM_THREADS=${OMP_NUM_THREADS:-2} pytest -q -n "${WORKERS:-2}" --dist worksteal "$@"
