# The Triton backend's checks. docs/gpu.md describes them.
.PHONY: gpu-compile gpu-compile-oldest gpu-check

OLDEST_TRITON := 3.6.0

gpu-compile: setup
	$(PYTHON) -m tests.gpu.compiling $(ARGS)

build/triton-$(OLDEST_TRITON): | setup
	$(PYTHON) -m pip install --no-deps --target $@ triton==$(OLDEST_TRITON)

gpu-compile-oldest: build/triton-$(OLDEST_TRITON)
	PYTHONPATH=$< $(PYTHON) -m tests.gpu.compiling $(ARGS)

# Runs in the active environment as it is, so the project's own must not come first on the path.
gpu-check:
	PATH="$${PATH#$(abspath $(VENV))/bin:}" python -m benchmarks.gpu_check $(ARGS)
