# Each target sets up what it needs in .venv. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
PACKAGE := .venv/package
INSTALLED := .venv/installed
NATIVE := $(shell find csrc tests benchmarks -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
BUILD := pyproject.toml setup.py constraints.txt $(filter csrc/%,$(NATIVE)) $(BIN)/pip
RECENT := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
# A process a core is faster than threads. The tests of threading set their own number,
# and their idle threads must not spin on a core that another process needs.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses=auto --dist=loadfile

.PHONY: demo test test-slow benchmark lint format fused

demo: $(PACKAGE)
	$(BIN)/python examples/demo.py

test: lint fused
	$(PYTEST) $(ARGS)

test-slow: fused
	$(PYTEST) -m slow $(ARGS)

benchmark: fused .venv/peers
	$(BIN)/pytest -s benchmarks
	$(BIN)/python benchmarks/time_to_error.py fosls_fast scikit-fem NGSolve NGSolve-hex DeepXDE
	$(BIN)/python benchmarks/reliability.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/inclusions.py
	$(BIN)/python benchmarks/memory.py
	for name in pinns frameworks share; do OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.$$name || exit; done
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

# A .venv whose Python is too old, or is gone, is made again.
ifneq ($(shell $(BIN)/python $(RECENT) 2>/dev/null && echo usable),usable)
.PHONY: $(BIN)/pip
endif

$(BIN)/pip:
	@$(PYTHON) $(RECENT) || { echo "$(PYTHON) is not Python 3.11 or later; name one, as in: make PYTHON=python3.12"; exit 1; }
	@echo "Setting up .venv. On Linux, torch and its CUDA libraries are a download of about 3 GB."
	$(PYTHON) -m venv --clear .venv

# Editable, so that the extension lies beside the sources that the tests import.
$(PACKAGE): $(BUILD)
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

$(INSTALLED): $(BUILD)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@ $(PACKAGE)

.venv/peers: pyproject.toml constraints.txt | $(INSTALLED)
	$(BIN)/pip install --constraint constraints.txt --editable '.[benchmark]'
	touch $@
