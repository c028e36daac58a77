#!/usr/bin/env bash
# usage: ci/gpu.sh sm_90|gfx942|gfx950
# The entry point of a GPU runner, which brings its own torch and CUDA or ROCm.
source "$(dirname "$0")/common.sh"
(($# == 1)) || die "usage: ci/gpu.sh sm_90|gfx942|gfx950"
install_jitkv test
jitkv doctor
# Without this check, a runner that lost its GPU would pass on the CPU.
jitkv selftest --expect "$1"
WORKERS=${WORKERS:-8} ci/test.sh
[[ $1 != sm_* ]] || ci/sanitize.sh
