#!/usr/bin/env bash
# Installs vLLM and SGLang in a venv of their own, and tests jitkv's back ends in them on the CPU.
# Arguments go to pytest: `-m slow` runs the two tests that CI has no time for.
source "$(dirname "$0")/common.sh"
[[ ! -x $VENV/bin/python ]] || PYTHON=${PYTHON:-$VENV/bin/python} # lends its torch
export PIP_COMPILE=0 # compiling every module would take minutes; few are imported
VENV=${ENGINES_VENV:-$TOOLCHAINS/engines}
# shellcheck disable=SC2119 # the arguments are for pytest
install_jitkv
# The engines come without their requirements, which are gigabytes of GPU libraries and two torches.
pip install --quiet --disable-pip-version-check -r tests/engines/requirements.txt
pip install --quiet --disable-pip-version-check --no-deps -r tests/engines/requirements-no-deps.txt
unset PYTHONDONTWRITEBYTECODE # each of the engines' processes imports thousands of modules
export OMP_NUM_THREADS=1
python -m pytest -q -n "${WORKERS:-2}" --dist worksteal tests/engines "$@"
