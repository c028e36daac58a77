#!/usr/bin/env bash
# Builds the sdist and, from it, the wheel. Then runs the demo outside the checkout, on an empty
# build cache, from the wheel and from a git URL.
source "$(dirname "$0")/common.sh"
install_jitkv ci
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
python -m build --outdir "$scratch/dist" >"$scratch/log" 2>&1 || die "$(cat "$scratch/log")"
cd "$scratch"

for source in dist/*.whl "git+file://$checkout"; do
  rm -rf site
  pip install --quiet --no-deps --target site "$source"
  diff <(git -C "$checkout" ls-files jitkv jitkv_plugins.py | sort) \
    <(cd site && find jitkv jitkv_plugins.py -type f -not -name '*.pyc' | sort) || die "$source has other files"
  export PYTHONPATH=$scratch/site JITKV_CACHE_DIR=$scratch/cache
  [[ $(python -c 'import jitkv; print(jitkv.__file__)') == "$scratch"/site/* ]] ||
    die "the checkout hides the installed package"
  site/bin/jitkv demo
done
