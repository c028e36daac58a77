#!/usr/bin/env bash
# Installs jitkv into .venv and runs `jitkv demo`.
source "$(dirname "$0")/common.sh"
# shellcheck disable=SC2119  # no extras
install_jitkv
jitkv demo "$@"
