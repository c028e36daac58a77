#!/usr/bin/env bash
# The hipcc of the toolchain that ci/install-rocm.sh makes, which copies this to bin/hipcc.
set -euo pipefail
home=$(dirname "$(dirname "$(realpath "$0")")")
# The headers of HIP 6.2 need a macro that clang has since dropped.
clang=("$home/bin/clang++" -x hip --rocm-path="$home" -D__AMDGCN_WAVEFRONT_SIZE=64)
[[ " $* " == *" -c "* ]] || exec "${clang[@]}" "$@"

# Parsing hip_runtime.h is nine tenths of a compile, so it is done once for each set of flags.
flags=()
for flag; do
  case $flag in
    -DTORCH_EXTENSION_NAME=*) ;;
    -D* | -O* | -f* | -g* | -std=* | --offload-arch=*) flags+=("$flag") ;;
  esac
done
header=$home/precompiled/$({ echo "${flags[*]}"; "${clang[0]}" --version; } | cksum | tr ' ' -)
for side in host device; do
  [[ -e $header.$side ]] ||
    "${clang[@]}" "${flags[@]}" "--cuda-$side-only" -fsyntax-only -Xclang -emit-pch \
      -Xclang -fpch-instantiate-templates -Xclang -o -Xclang "$header.$side" \
      "$home/precompiled/runtime.hip"
  clang+=("-Xarch_$side" "-Wp,-include-pch,$header.$side")
done
exec "${clang[@]}" "$@"
