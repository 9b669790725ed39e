PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
DEV_READY := .venv/.dev-installed
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_OUT := out/demo

.PHONY: demo test types pytest install

demo: $(READY)
	$(BIN)/thinbit tune $(DEMO_MODEL) --out $(DEMO_OUT)
	$(BIN)/thinbit generate $(DEMO_OUT) --prompt "Why is the sky blue?"

test: $(DEV_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(MAKE) --jobs 2 types pytest

# Without its cache, mypy takes minutes on one core, so it runs beside the tests.
types: $(DEV_READY)
	$(BIN)/mypy

pytest: $(DEV_READY)
	$(BIN)/pytest -q -n auto --maxprocesses 4

install: $(DEV_READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# The tests compile the GPU kernels. A CUDA build of torch brings its own versions of these compilers.
$(DEV_READY): $(READY)
	$(INSTALL) --editable ".[dev]"
	$(BIN)/python -c "import sys, torch; sys.exit(sys.platform == 'linux' and not torch.version.cuda)" || \
		$(INSTALL) triton==3.6.0 cuda-bindings==13.0.3 nvidia-cuda-nvrtc==13.0.88
	touch $@
