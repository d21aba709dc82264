#!/usr/bin/env bash
# Builds, tests and benchmarks on a GPU machine, offline. Results go to $OUT.
# It needs nvcc, CMake, Ninja, and a Python with torch, nanobind, pytest, rich and ml_dtypes.
# Wheels in wheels/ (Liger-Kernel, or anything that the machine lacks) are used too.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=${OUT:-build/gpu-check}
mkdir -p "$out"

if compgen -G 'wheels/*.whl' >/dev/null; then
  "$python" -m pip install --quiet --no-index --no-deps --upgrade --target build/wheels wheels/*.whl
  export PYTHONPATH=$PWD/build/wheels PATH=$PWD/build/wheels/bin:$PATH
fi

scripts/build.sh -DXFUSED_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=native -DXFUSED_EMULATOR=OFF
status=0
timeout 180 "$python" -m pytest --device cuda -q | tee "$out/tests.txt" | tail -n 30 || status=1
timeout 200 "$python" -m xfused bench --device cuda --dtype bfloat16 --tokens 1,128,8192 \
  --json "$out/bench.json" | tee "$out/bench.txt" || status=1
exit $status
