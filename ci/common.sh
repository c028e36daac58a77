# shellcheck shell=bash
# Sourced by the other scripts: moves to the repository's root and defines their helpers.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

VENV=${VENV:-$PWD/.venv}
TOOLCHAINS=$PWD/.toolchains

die() { echo "error: $*" >&2; exit 1; }
have() { command -v "$1" >/dev/null; }
has_nvidia_gpu() { have nvidia-smi && nvidia-smi -L >/dev/null 2>&1; }
has_amd_gpu() { [[ -e /dev/kfd ]]; }

# A venv that sees the torch of $PYTHON if that is new enough: torch is gigabytes, and only its
# owner knows which build suits the machine. TORCH_VERSION installs that version instead.
make_venv() {
  local python=${PYTHON:-python3} packages
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    die "jitkv needs Python 3.11 or newer; name one with PYTHON=..."
  "$python" -m venv "$VENV" || die "cannot make a venv; on Debian or Ubuntu, install python3-venv"
  [[ -z ${TORCH_VERSION:-} ]] || return 0
  packages=$("$python" - <<'PYTHON'
import importlib.metadata, re
for torch in importlib.metadata.distributions(name="torch"):
    if tuple(map(int, re.findall(r"\d+", torch.version)[:2])) >= (2, 11):
        print(torch.locate_file(""))
    break
PYTHON
  )
  local site=("$VENV"/lib/python3*/site-packages)
  [[ -z $packages || $packages -ef ${site[0]} ]] ||
    echo "import site; site.addsitedir('$packages')" >"${site[0]}/outer-torch.pth"
}

# usage: install_jitkv [EXTRA...]. Installs the checkout into $VENV and puts that on PATH.
install_jitkv() {
  local extras=("$@") torch=()
  have "${CXX:-c++}" || die "jitkv needs a C++20 compiler; on Debian or Ubuntu, install g++"
  [[ -x $VENV/bin/pip ]] || make_venv
  if [[ -n ${TORCH_VERSION:-} ]]; then
    torch=("torch==$TORCH_VERSION")
  elif ! "$VENV/bin/python" -c 'import importlib.metadata as m; m.version("torch")' 2>/dev/null; then
    ! has_amd_gpu || die "install a ROCm build of torch 2.11 or newer, then remove $VENV and retry"
    has_nvidia_gpu || torch=("torch==2.13.0")
  fi
  if has_nvidia_gpu && ! have_nvcc; then extras+=(nvcc); fi
  echo "Installing jitkv into $VENV"
  local list
  list=$(IFS=,; echo "${extras[*]}")
  "$VENV/bin/pip" install --quiet --disable-pip-version-check "${torch[@]}" -e ".${list:+[$list]}"
  export PATH=$VENV/bin:$PATH
}

have_nvcc() { have nvcc || [[ -x ${CUDA_HOME:-/usr/local/cuda}/bin/nvcc ]]; }

# Picks up the toolchain that ci/install-rocm.sh made, unless the caller chose another.
find_rocm() {
  if [[ -z ${ROCM_HOME:-} && -x $TOOLCHAINS/rocm/bin/hipcc ]]; then
    export ROCM_HOME=$TOOLCHAINS/rocm
  fi
}

# usage: conda_install PREFIX PACKAGE...
conda_install() {
  local client
  for client in micromamba mamba conda; do
    have "$client" || continue
    "$client" create --quiet --yes --prefix "$1" --override-channels -c conda-forge "${@:2}"
    return
  done
  die "packages from conda-forge are needed (${*:2}); install micromamba, mamba or conda"
}
