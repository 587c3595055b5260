PYTHON ?= python3
VENV ?= .venv
CLIENTS_VENV ?= .venv-clients
TOOLS ?= .venv-deploy
CONDA_TOOLS := kubernetes-helm=4.2.0 kubernetes-server=1.34.3 etcd=3.4.16 docker-compose=5.5.1
CODEX_PACKAGE := @openai/codex@0.177.3
GPU_KERNEL_TESTS := tests/unit/engine/kernels/gpu
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt
DEBIAN := $(abspath $(TOOLS))/debian
WITH_TOOLS = PATH="$(abspath $(TOOLS))/conda/bin:$(DEBIAN)/bin:$$PATH" \
  LD_LIBRARY_PATH="$(DEBIAN)/lib$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}"

.PHONY: serve test test-deploy test-gpu test-gpu-kernels test-compilers test-containers bytecode test-quick test-rdma test-clients test-agents test-quantized test-families test-sharing test-teams venv tools lint simulate guards clean

# make serve ARGS="MODEL --decode 2"
serve: $(VENV)/.runtime
	@exec $(BIN)/baton serve $(ARGS)

# Many tests mostly wait for timeouts, so there are more processes than cores. OpenMP's threads would spin among them.
test: $(VENV)/.dev tools
	$(MAKE) --jobs=2 --output-sync --no-print-directory lint kernels-float32 kernels-bfloat16 kernels-float16 bytecode
	OMP_NUM_THREADS=1 $(WITH_TOOLS) $(BIN)/pytest --numprocesses=4 --dist=loadfile --no-loadscope-reorder \
	  --ignore=$(GPU_KERNEL_TESTS) $(ARGS)

test-deploy: $(VENV)/.dev tools
	$(WITH_TOOLS) $(BIN)/pytest tests/e2e/deploy $(ARGS)

# Or each test process would compile these for itself, at the same time.
bytecode: $(VENV)/.dev
	$(BIN)/python -c "import openai, playwright.sync_api, tests.support.faults; from transformers import LlamaForCausalLM"

kernels-%: $(VENV)/.dev
	$(BIN)/python -m tests.support.compile_kernels $*

test-gpu: $(VENV)/.dev kernels-float32
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=3 --dist=loadfile tests/slow/gpu $(ARGS)

test-gpu-kernels: $(VENV)/.dev kernels-float32
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 $(GPU_KERNEL_TESTS) $(ARGS)

test-compilers: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadfile tests/slow/compilers $(ARGS)

test-quick: $(VENV)/.dev tools
	$(WITH_TOOLS) $(BIN)/pytest -m "not slow" --ignore=tests/e2e/deploy $(ARGS)

test-rdma: $(VENV)/.dev
	$(BIN)/python -m tests.slow.rdma $(ARGS)

test-containers: $(VENV)/.dev tools
	$(WITH_TOOLS) $(BIN)/python -m tests.slow.containers $(ARGS)

test-clients: $(VENV)/.dev $(CLIENTS_VENV)/.ready
	CLIENTS_VENV=$(CLIENTS_VENV) $(BIN)/pytest -s tests/slow/clients/check_*.py $(ARGS)

test-agents: $(VENV)/.dev tools kernels-float32 $(if $(shell command -v npm),$(TOOLS)/codex/.ready)
	OMP_NUM_THREADS=1 CODEX="$(abspath $(TOOLS))/codex/node_modules/.bin/codex" $(WITH_TOOLS) \
	  $(BIN)/pytest --numprocesses=3 --dist=loadfile tests/slow/agents $(ARGS)

test-teams: $(VENV)/.dev tools kernels-float32
	OMP_NUM_THREADS=1 $(WITH_TOOLS) $(BIN)/pytest --numprocesses=3 --dist=loadfile tests/slow/teams $(ARGS)

test-quantized: $(VENV)/.dev $(VENV)/quantizers/.ready kernels-float32
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadfile tests/slow/quantized $(ARGS)

test-families: $(VENV)/.dev kernels-float32
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=3 tests/slow/families $(ARGS)

test-sharing: $(VENV)/.dev tools kernels-float32
	OMP_NUM_THREADS=1 $(WITH_TOOLS) $(BIN)/pytest --numprocesses=3 tests/slow/sharing $(ARGS)

venv: $(VENV)/.dev

# What cannot be fetched is looked for on PATH, and a test that lacks a tool says what to install.
tools: $(if $(shell command -v micromamba),$(TOOLS)/conda/.ready) $(if $(shell command -v apt-get),$(TOOLS)/debian/.ready)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make simulate ARGS="--seeds 10000"
simulate: $(VENV)/.dev
	$(BIN)/python -m tests.simulation.simulator $(ARGS)

guards: $(VENV)/.dev tools
	$(WITH_TOOLS) $(BIN)/python -m tests.slow.guards $(ARGS)

clean:
	rm -rf $(VENV) $(CLIENTS_VENV) $(TOOLS) build dist .mypy_cache .pytest_cache .ruff_cache .import_linter_cache .hypothesis

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Baton needs Python 3.11 or newer; try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

# The tests read trl's published chat templates and never import it, so it goes in a folder of its own.
$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-deps --upgrade --target $(VENV)/published trl
	@touch $@ $(VENV)/.runtime

# These libraries write the quantized checkpoints, in a process of their own. AutoGPTQ's wheels stop at Python 3.11, but
# only its Python code is used.
$(VENV)/quantizers/.ready: tests/slow/quantized/requirements.txt | $(BIN)/pip
	$(INSTALL) --no-deps --upgrade --target $(@D) --requirement $<
	$(INSTALL) --no-deps --upgrade --target $(@D) --python-version 3.11 --platform manylinux2014_x86_64 auto-gptq==0.7.1
	@touch $@

$(CLIENTS_VENV)/.ready: tests/slow/clients/requirements.txt
	$(PYTHON) -m venv $(CLIENTS_VENV)
	$(CLIENTS_VENV)/bin/python -m pip install --disable-pip-version-check --requirement $<
	@touch $@

# These programs need none of the packages that they name as dependencies.
$(TOOLS)/conda/.ready: Makefile
	rm -rf $(@D)
	-micromamba create --quiet --yes --no-deps --prefix "$(abspath $(@D))" --override-channels --channel conda-forge \
	  $(CONDA_TOOLS) && touch $@

$(TOOLS)/codex/.ready: Makefile
	mkdir -p $(@D)
	-npm install --silent --no-audit --no-fund --ignore-scripts --prefix $(@D) $(CODEX_PACKAGE) && touch $@

# The tests have zod itself write the schemas that its users send.
tools: $(if $(shell command -v npm),$(TOOLS)/zod/.ready)
$(TOOLS)/zod/.ready: Makefile
	-npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$(@D)" zod@4.6.7 && touch $@

$(TOOLS)/debian/.ready: tests/support/fetch_debian_tools.sh
	-$< "$(DEBIAN)" && touch $@
