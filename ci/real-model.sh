#!/usr/bin/env bash
# Downloads a small model. Prebuilds its kernels with the GPU hidden, generates from that cache as a
# locked-down image would. Then compares generation and the serving example with transformers alone.
source "$(dirname "$0")/common.sh"
install_jitkv test
MODEL=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
image=$(mktemp -d)
trap 'chmod -R u+w "$image"; rm -rf "$image"' EXIT

target=$(jitkv doctor | sed -n 's/^target *//p')
CUDA_VISIBLE_DEVICES='' HIP_VISIBLE_DEVICES='' JITKV_CACHE_DIR=$image/kernels \
  jitkv warm "$MODEL" --target "$target"
chmod -R a-w "$image"
env PATH=/nowhere JITKV_DISABLE_JIT=1 JITKV_PREBUILT_DIRS="$image/kernels" \
  JITKV_CACHE_DIR="$image/unused" "$VENV/bin/jitkv" generate "$MODEL" \
  "What is the capital of France?" --max-new-tokens 16 | grep Paris
[[ ! -e $image/unused ]] || die "generation wrote to the build cache"

JITKV_PREBUILT_DIRS=$image/kernels python ci/real_weights.py
JITKV_PREBUILT_DIRS=$image/kernels python examples/continuous_batching.py "$MODEL" |
  grep -E ' [1-9][0-9]* tokens from cached prefixes, [1-9][0-9]* preemptions'
