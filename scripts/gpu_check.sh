#!/usr/bin/env bash
# Builds, tests and benchmarks on a GPU machine, offline, in under 8 minutes. Results go to $OUT.
#
# It needs nvcc, CMake, Ninja, and a Python with torch, nanobind and the test extra. Wheels in
# wheels/ are used too: Liger-Kernel, and anything that the machine lacks.
# Arguments choose steps. With none, every step runs and has a time limit; a named step has none.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=${OUT:-build/gpu-check}
mkdir -p "$out"
export PYTHONPATH=$PWD:$PWD/build/wheels PATH=$PWD/build/wheels/bin:$PATH
chosen=" $* " status=0
workers=$(($(getconf _NPROCESSORS_ONLN) * 3 / 4))

# step NAME SECONDS COMMAND...
step() {
  local name=$1 seconds=$2
  shift 2
  [[ $chosen == "  " ]] || { [[ $chosen == *" $name "* ]] && seconds=0; } || return 0
  timeout "$seconds" "$@" >"$out/$name.txt" 2>&1
  local result=$?
  echo "== $name: $([[ $result == 0 ]] && echo passed || echo "FAILED with status $result")"
  tail -n 6 "$out/$name.txt"
  return $result
}

if compgen -G 'wheels/*.whl' >/dev/null; then
  "$python" -m pip install --quiet --no-index --no-deps --upgrade --target build/wheels wheels/*.whl
fi
BUILD_FOLDER=build/gpu scripts/build.sh -DXFUSED_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=native \
  -DXFUSED_EMULATOR=OFF -DXFUSED_INSTRUCTION_SETS=baseline \
  >"$out/build.txt" 2>&1 || { tail -n 40 "$out/build.txt"; exit 1; }

# Checks share the GPU; benchmarks have it to themselves.
pytest=("$python" -m pytest -q --device cuda)
checks=()
step tests 200 "${pytest[@]}" -n "$workers" --dist worksteal & checks+=($!)
step huge 200 "${pytest[@]}" -m huge & checks+=($!)
step verify 200 "$python" -m xfused coverage --verify & checks+=($!)
for tool in memcheck racecheck; do
  if command -v compute-sanitizer >/dev/null; then
    # Without the caching allocator every tensor is an allocation of its own, so overruns show.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 step $tool 200 compute-sanitizer --tool $tool \
      --error-exitcode 1 --kernel-name kns=xfused "${pytest[@]}" \
      -k 'bfloat16 and (test_kernel or test_backward_kernel) or path_of_their_own' & checks+=($!)
  else
    echo "== $tool: NOT RUN, because compute-sanitizer is not on PATH"
  fi
done
for check in "${checks[@]}"; do wait "$check" || status=1; done

bench=("$python" -m xfused bench --device cuda --dtype bfloat16)
step bench 150 "${bench[@]}" --tokens 1,8192 --json "$out/bench.json" \
  fused_rope fused_qkv_rope rms_norm swiglu || status=1
step model 60 "$python" -m xfused bench-model random-1b --device cuda --phase decode,train \
  --json "$out/model.json" || status=1
if [[ $chosen == *" sweep "* ]]; then
  step sweep 0 "${bench[@]}" --tokens 1,128,8192 --json "$out/sweep.json" || status=1
fi
exit $status
