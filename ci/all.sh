#!/usr/bin/env bash
# Everything that can be checked without a GPU. Here a missing toolchain is a failure, not a skip.
source "$(dirname "$0")/common.sh"
export JITKV_CACHE_DIR=${JITKV_CACHE_DIR:-$TOOLCHAINS/cache} JITKV_TEST_TOOLCHAINS=required

failed=()
step() {
  local start=$SECONDS
  echo "== $*"
  "$@" || failed+=("$*")
  echo "== $* took $((SECONDS - start)) s"
}

step ci/lint.sh
step ci/install-rocm.sh
have_nvcc || install_jitkv nvcc
step ci/package.sh
step ci/real-model.sh
step ci/engines.sh
step env GLOO_SOCKET_IFNAME=lo "$VENV/bin/python" -m torch.distributed.run --nproc-per-node 2 \
  --master-addr 127.0.0.1 --local-addr 127.0.0.1 examples/disaggregated.py
step ci/test.sh -m slow
step ci/test.sh
((${#failed[@]} == 0)) || die "these steps failed:$(printf '\n  %s' "${failed[@]}")"
