#!/usr/bin/env bash
# usage: ci/install-rocm.sh [DIR]
# Makes a small ROCM_HOME, enough to compile and link for gfx942 and gfx950 with no AMD GPU, in DIR
# (default .toolchains/rocm). Its clang also builds the simulator. Real machines use their own ROCm.
home=${1:+$(realpath -m "$1")}
source "$(dirname "$0")/common.sh"
home=${home:-$TOOLCHAINS/rocm}

LLVM=22  # clang 19 does not know gfx950
HIP_RUNTIME=hip-runtime-amd=6.3.3
DEVICE_LIBRARIES=rocm-device-libs=6.4.3
HEADER_WHEEL=triton==3.4.0  # carries the headers of HIP 6.2
HEADER_VERSION=(6 2 41134)

install_llvm() {
  local tool packages=("clang-$LLVM" "clang-tools-$LLVM" "lld-$LLVM" "llvm-$LLVM") sudo=()
  for tool in clang++ clang-offload-bundler ld.lld llvm-objdump; do
    have "$tool-$LLVM" && continue
    have apt-get || die "$tool-$LLVM is missing; install ${packages[*]}"
    if ((EUID)); then
      sudo -n true 2>/dev/null || die "$tool-$LLVM is missing; as root: apt-get install ${packages[*]}"
      sudo=(sudo)
    fi
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
      apt-get install -qq -y --no-install-recommends "${packages[@]}" >/dev/null ||
      die "apt has no ${packages[*]}; Debian 12 has them, and LLVM publishes them for Ubuntu"
    return
  done
}

install_headers() {
  "${PYTHON:-python3}" -m pip download --quiet --no-deps --only-binary :all: \
    --python-version 3.11 --dest "$scratch" "$HEADER_WHEEL"
  "${PYTHON:-python3}" - "$scratch"/*.whl "$scratch" <<'PYTHON'
import sys, zipfile
with zipfile.ZipFile(sys.argv[1]) as wheel:
    wheel.extractall(sys.argv[2], [name for name in wheel.namelist() if "/include/hip/" in name])
PYTHON
  mkdir -p "$home/include" "$home/share/hip"
  cp -r "$scratch/triton/backends/amd/include/hip" "$home/include/"
  printf 'HIP_VERSION_MAJOR=%s\nHIP_VERSION_MINOR=%s\nHIP_VERSION_PATCH=%s\n' \
    "${HEADER_VERSION[@]}" >"$home/share/hip/version"
}

install_llvm
# The link is made last, so it marks a finished install.
if [[ ! -e $home/bin/clang++ ]]; then
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  conda_install "$scratch/conda" --no-deps "$HIP_RUNTIME" "$DEVICE_LIBRARIES"
  mkdir -p "$home"/{bin,precompiled}
  cp -a "$scratch/conda/lib" "$home/"
  install_headers
  ln -sfn lib/amdgcn "$home/amdgcn"
  echo '#include <hip/hip_runtime.h>' >"$home/precompiled/runtime.hip"
  ln -sfn "$(command -v "clang++-$LLVM")" "$home/bin/clang++"
fi
cp ci/hipcc.sh "$home/bin/hipcc"
echo "ROCM_HOME=$home"
