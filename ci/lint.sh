#!/usr/bin/env bash
# Lints the Python, the C++, the shell scripts and the workflow.
source "$(dirname "$0")/common.sh"
install_jitkv ci
ruff check
ruff format --check
mypy
git ls-files -z 'jitkv/*.h' 'jitkv/*.cpp' 'tests/*.h' 'tests/*.cpp' 'tests/*.cu' |
  xargs -0 clang-format --dry-run --Werror
[[ -x $TOOLCHAINS/lint/bin/actionlint ]] || conda_install "$TOOLCHAINS/lint" actionlint shellcheck
export PATH=$TOOLCHAINS/lint/bin:$PATH
shellcheck --external-sources --source-path=ci .ci/run ci/*.sh
actionlint
