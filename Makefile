PYTHON ?= python3
BIN := .venv/bin
TEST_PROCESSES ?= 3
TORCH_VERSIONS ?= 2.9 2.11

.PHONY: demo test test-cluster test-platforms test-torch-versions gpu-check lint bench

demo: .venv/installed
	$(BIN)/paceline demo

# A file's tests stay in one process, since they share test hosts and jobs that are costly to start.
# Left to itself, xdist would save the slowest files, which have the fewest tests, for last.
# The tests start Python hundreds of times, and it may not be allowed to keep bytecode itself.
test test-cluster test-platforms: .venv/installed-dev
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses $(TEST_PROCESSES) --dist loadfile --no-loadscope-reorder --durations 30 -m '$(SELECTION)'

test: SELECTION := not (cluster or slow or platform)
test-cluster: SELECTION := (cluster or slow) and not platform
test-platforms: SELECTION := platform

# The engine's tests on older releases of torch. Each gets an environment of several GB, so CI leaves this out.
test-torch-versions: $(TORCH_VERSIONS:%=.venv-torch-%/installed)
	status=0; for version in $(TORCH_VERSIONS); do \
	    .venv-torch-$$version/bin/python -c 'import torch; print("torch", torch.__version__)'; \
	    .venv-torch-$$version/bin/pytest --numprocesses $(TEST_PROCESSES) --dist loadfile tests/engine || status=1; \
	done; exit $$status

# A GPU's machine usually has its own torch, and may have no network, so this installs nothing.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m tests.gpu_check $(FLAGS)

bench: .venv/installed
	$(BIN)/paceline bench benchmarks/suites/quick.toml --out bench-runs/quick
	$(BIN)/paceline kpi check bench-runs/quick benchmarks/baselines/quick --max-age 1

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[all]'
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[all,dev]'
	touch $@ .venv/installed

# torchvision 0.24 goes with torch 2.9, 0.25 with 2.10, and so on. Naming it saves pip from trying every later one.
.venv-torch-2.%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --editable '.[all,dev]' 'torch==2.$*.*' "torchvision==0.$$(($* + 15)).*"
	touch $@
