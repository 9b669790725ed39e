PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_OUT := out/demo

.PHONY: demo test install

demo: $(READY)
	$(BIN)/thinbit tune $(DEMO_MODEL) --out $(DEMO_OUT)
	$(BIN)/thinbit generate $(DEMO_OUT) --prompt "Why is the sky blue?"

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n auto --maxprocesses 4

install: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
