#!/usr/bin/env bash
# Compiles the kernels and the CUDA emulator, and puts the libraries beside the Python sources.
# Arguments go to CMake.
set -euo pipefail
cd "$(dirname "$0")/.."

folder=${BUILD_FOLDER:-build/native}
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
cmake -G Ninja -B "$folder" --log-level=WARNING \
  -DPython_EXECUTABLE="$python" -DXFUSED_EMULATOR=ON "$@"
cmake --build "$folder" --parallel "$(getconf _NPROCESSORS_ONLN)"
cmake --install "$folder" --prefix . >/dev/null
