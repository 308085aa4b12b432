VENV ?= .venv
PYTHON := $(VENV)/bin/python
PYTEST := $(PYTHON) -m pytest
INSTALL := $(PYTHON) -m pip install --no-build-isolation --config-settings build-dir=build/editable
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo setup test test-slow lint format sanitize bench bench-quick clean

demo: setup
	$(VENV)/bin/fastbdl demo

setup: $(VENV)/installed

$(PYTHON):
	python3 -m venv $(VENV)

# The build tools stay in the environment, so that a change in csrc/ rebuilds only what it touches.
$(VENV)/installed: pyproject.toml CMakeLists.txt $(wildcard csrc/*) | $(PYTHON)
	$(PYTHON) -m pip install scikit-build-core nanobind cmake ninja
	$(INSTALL) -e '.[dev]'
	touch $@

# Two processes of two threads each: threads that wait must not spin.
test: setup
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive $(PYTEST) -n 2 --dist worksteal

test-slow: setup
	$(PYTEST) -m slow

lint: setup
	ruff check .
	ruff format --check .
	mypy

format: setup
	ruff check --fix .
	ruff format .
	clang-format -i csrc/*

# The native tests under AddressSanitizer and UBSan. "wide" has AVX-512's lanes on any processor.
# Python's -S keeps the installed modules off the path.
SANITIZED_ISAS ?= baseline;avx2;wide
sanitize: setup
	cmake -S . -B build/sanitize -G Ninja -DFASTBDL_SANITIZE=ON '-DFASTBDL_ISAS=$(SANITIZED_ISAS)' \
	    -DPython_EXECUTABLE=$(abspath $(PYTHON)) -Dnanobind_DIR="$$($(PYTHON) -m nanobind --cmake_dir)"
	cmake --build build/sanitize --parallel 2
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	    ASAN_OPTIONS=detect_leaks=0 \
	    PYTHONPATH="build/sanitize:$$($(PYTHON) -c 'import site; print(site.getsitepackages()[0])')" \
	    $(PYTHON) -S -m pytest -s tests/ops tests/backends -k 'native and not memory'

bench: setup
	$(INSTALL) -e '.[bench]'
	$(PYTEST) benchmarks --benchmark-quiet --report results/bench $(ARGS)

bench-quick:
	$(MAKE) bench ARGS='--quick --seconds 0.2 $(ARGS)'

clean:
	rm -rf build dist results $(VENV)

-include gpu.mk
