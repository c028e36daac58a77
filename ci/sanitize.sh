#!/usr/bin/env bash
# Runs the ops' GPU tests under compute-sanitizer's memcheck. Arguments go to pytest.
# Run ci/test.sh first: a build under the sanitizer can hang, so none is allowed here.
source "$(dirname "$0")/common.sh"
have compute-sanitizer || die "compute-sanitizer, from the CUDA toolkit, is not on PATH"
install_jitkv test
export JITKV_DISABLE_JIT=1

memcheck() {
  compute-sanitizer --target-processes application-only --kernel-name kns=jitkv \
    --report-api-errors no --error-exitcode 1 python -m pytest -q -m gpu \
    tests/writes tests/test_gather.py tests/attention tests/copies tests/test_streams.py "$@"
}

# Without torch's allocator an overrun leaves its allocation, but no graph can be captured.
graphs='captured or graphs or test_streams'
PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
  memcheck -k "not ($graphs or compil or opcheck or more_threads)" "$@"
memcheck -k "$graphs" "$@"
