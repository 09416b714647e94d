# Each target sets up what it needs in .venv. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
NATIVE := $(shell find csrc tests benchmarks -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-slow benchmark lint format fused

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: lint fused
	$(BIN)/pytest $(ARGS)

test-slow: fused
	$(BIN)/pytest -m slow $(ARGS)

benchmark: fused .venv/peers
	$(BIN)/pytest -s benchmarks
	$(BIN)/python benchmarks/time_to_error.py fosls_fast search scikit-fem deepxde
	$(BIN)/python benchmarks/inclusions.py
	$(BIN)/python benchmarks/memory.py
	for n in 1 2; do \
		$(BIN)/torchrun --nnodes 1 --master-addr 127.0.0.1 --nproc-per-node $$n benchmarks/ranks.py \
			|| exit; \
	done

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(INSTALLED)
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

# The package installs without a compiler, but tests must not pass on the PyTorch twins alone.
fused: $(INSTALLED)
	$(BIN)/python -c 'import sys, fosls_fast as ff; sys.exit(ff.backend_info()["reason"])' \
		|| { rm $(INSTALLED); exit 1; }

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Editable, so that the extension lies beside the sources that the tests import.
$(INSTALLED): pyproject.toml setup.py constraints.txt $(filter csrc/%,$(NATIVE)) | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv/peers: pyproject.toml constraints.txt | $(INSTALLED)
	$(BIN)/pip install --constraint constraints.txt --editable '.[benchmark]'
	touch $@
