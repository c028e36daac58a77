#!/usr/bin/env bash
# Runs the ops' GPU tests under compute-sanitizer's memcheck. Arguments go to pytest.
# Run ci/test.sh first: a build under the sanitizer can hang, so none is allowed here.
source "$(dirname "$0")/common.sh"
have compute-sanitizer || die "compute-sanitizer, from the CUDA toolkit, is not on PATH"
install_jitkv test
# Without torch's allocator an overrun leaves its allocation, but no graph can be captured.
export JITKV_DISABLE_JIT=1 PYTORCH_NO_CUDA_MEMORY_CACHING=1
compute-sanitizer --target-processes application-only --kernel-name kns=jitkv \
  --report-api-errors no --error-exitcode 1 \
  python -m pytest -q -m gpu -k 'not (compil or captur or replay or opcheck or more_threads)' \
  tests/writes tests/test_gather.py tests/attention tests/copies \
  --ignore tests/copies/test_streams.py "$@"
