#!/usr/bin/env bash
# Check that each image's requirements resolve for its Python and its glibc, without building it.
set -euo pipefail
cd "$(dirname "$0")/.."

resolve() {
  local glibc=$1
  shift
  .venv/bin/uv pip compile --quiet --python-version 3.12 --python-platform "x86_64-manylinux_$glibc" \
    --constraints constraints.txt "$@" > /dev/null
  echo "Resolved: $*"
}

resolve 2_36 deploy/requirements-frontend.txt
resolve 2_39 deploy/requirements-triton.txt
resolve 2_39 deploy/requirements-triton.txt deploy/requirements-gpu.txt
