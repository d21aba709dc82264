# Every target sets up what it needs: environments in .venv and .venv-xla, kernels in build/.
PYTHON ?= python3
BIN := .venv/bin
XLA_BIN := .venv-xla/bin
NATIVE_SOURCES = $(shell find xfused tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# Installs the dependencies and points the environment at this checkout. `build` does the compiling.
INSTALL := -m pip install --quiet -C wheel.cmake=false -C editable.mode=inplace -e

CORES := $(shell getconf _NPROCESSORS_ONLN)
# Checks that are calls compile much faster than inlined ones.
SANITIZE := -Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all \
	--param=asan-instrumentation-with-call-threshold=0
KERNELS_ONLY := PATH="$(abspath $(BIN)):$$PATH" cmake -G Ninja --log-level=WARNING \
	-DXFUSED_BINDING=OFF -DXFUSED_CUDA=OFF -DXFUSED_EMULATOR=ON

.PHONY: docs test-fuzz test-huge test-sanitized test-qemu
.PHONY: demo test test-torch test-xla test-package lint format build gpu-check clean

demo: build
	$(BIN)/python -m xfused demo

test: lint test-torch test-xla test-package

test-torch: build
	$(BIN)/python -m pytest -n 2 --require-device cpu,cuda-emulated

# The other instruction sets' kernels do not depend on torch's version, so test-torch covers them.
test-xla: build .venv-xla/installed
	$(XLA_BIN)/python -m pytest -n 2 --device cpu,xla -k 'not cpu-avx and not cpu-baseline'

# About 100,000 new random calls.
test-fuzz: build
	XFUSED_FUZZ_CASES=600 $(BIN)/python -m pytest -n 2 tests/fuzz

test-huge: build
	$(BIN)/python -m pytest -m huge

test-sanitized: build
	$(KERNELS_ONLY) -B build/sanitized -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="$(SANITIZE)"
	$(BIN)/ninja -C build/sanitized -j $(CORES)
	$(BIN)/python -m pytest -n 2 --device sanitized

# Needs Debian's qemu-user and g++-aarch64-linux-gnu.
test-qemu: build
	$(KERNELS_ONLY) -B build/arm -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	$(BIN)/ninja -C build/arm -j $(CORES) server xfused_cpu_baseline
	$(BIN)/python -m pytest -n 2 --device qemu

# Builds and installs the package several times over; ccache makes the repeats quick.
test-package: build .venv-xla/installed
	$(BIN)/python -m pytest -m package

docs: build
	sed -i '/^| op |/,$$d' docs/coverage.md
	$(BIN)/python -m xfused coverage --format markdown | grep '^|' >> docs/coverage.md

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: .venv/installed
	$(BIN)/ruff format --quiet .
	$(BIN)/ruff check --fix --quiet --exit-zero .
	@$(BIN)/clang-format -i $(NATIVE_SOURCES)

# The kernels link no PyTorch, so one build serves both environments.
build: .venv/installed
	PATH="$(abspath $(BIN)):$$PATH" scripts/build.sh $(CMAKE_ARGS)

# Uses the machine's own Python and torch, and no network.
gpu-check:
	PYTHON=$(PYTHON) scripts/gpu_check.sh $(STEPS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) '.[test,bench,dev]'
	touch $@

.venv-xla/installed: pyproject.toml
	$(PYTHON) -m venv .venv-xla
	$(XLA_BIN)/python $(INSTALL) '.[test,xla]' 'transformers==5.17.*'
	touch $@

clean:
	rm -rf build xfused/*.so
