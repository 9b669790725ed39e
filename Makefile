PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
DEV_READY := .venv/.dev-installed
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_OUT := out/demo
# Most of what is installed is never imported, so Python compiles the rest on first use, and must keep the result.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-kernels test-asan types pytest install

demo: $(READY)
	$(BIN)/thinbit tune $(DEMO_MODEL) --out $(DEMO_OUT)
	$(BIN)/thinbit generate $(DEMO_OUT) --prompt "Why is the sky blue?"

test: $(DEV_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(MAKE) --jobs 2 types pytest

# Without its cache, mypy takes a minute or more on one core, so it runs beside the tests.
types: $(DEV_READY)
	$(BIN)/mypy

pytest: $(DEV_READY)
	$(BIN)/pytest -q -n auto --maxprocesses 4

test-kernels: $(DEV_READY)
	THINBIT_ALL_KERNELS=1 $(BIN)/pytest -q -n auto tests/kernels

test-asan: $(DEV_READY)
	CC="gcc -fsanitize=address --param asan-instrumentation-with-call-threshold=0 -fno-sanitize-address-use-after-scope" \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest -q tests/kernels/test_simd.py tests/llm/test_cpu_backend.py

install: $(DEV_READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# The tests compile the GPU kernels. A CUDA build of torch brings its own versions of these compilers.
$(DEV_READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[dev]"
	$(BIN)/python -c "import sys, torch; sys.exit(sys.platform == 'linux' and not torch.version.cuda)" || \
		$(INSTALL) triton==3.6.0 cuda-bindings==13.0.3 nvidia-cuda-nvrtc==13.0.88
	touch $@ $(READY)
