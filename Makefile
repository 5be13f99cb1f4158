PYTHON ?= python3
BIN := .venv/bin
# One more than the cores, since many tests wait for a timeout.
PARALLEL := -q -n 3 --dist worksteal
PYTEST := $(BIN)/pytest $(PARALLEL)
TORCH ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/fabriclab-tests/torch
LOWEST := .venv/lowest

# Hundreds of processes start in the tests, and each would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-slow test-lowest test-install test-tools test-torch test-docker test-slurm soak lint bench

demo: .venv/.core
	$(BIN)/fabriclab run upn512 --set links.retry=false --set links.loss=0.5% --fault flap=nic3-sw0,at=2us,duration=5us
	@echo
	@echo "Next, try a small program of atomics through heavy loss:"
	@echo "  $(BIN)/fabriclab run upn512 --program examples/counter.py --set links.retry=false --set links.loss=10%"

test: .venv/.dev
	$(PYTEST)

test-all: test test-slow test-lowest test-install test-tools test-torch test-docker

# The manual's commands, and the tests that start many processes or take over a second or so.
test-slow: .venv/.dev
	$(PYTEST) -m "slow and not soak"

# Needs micromamba, to fetch the oldest Python.
test-lowest: $(LOWEST)/.ready
	$(LOWEST)/bin/python -m pytest $(PARALLEL)

# Needs micromamba, to fetch the newest Python.
test-install: .venv/.dev
	$(PYTEST) -m install

# Needs Debian's chromium, nodejs, prometheus and tshark.
test-tools: .venv/.dev
	$(PYTEST) -m tools

# Needs micromamba, to fetch PyTorch's CPU build.
test-torch: $(TORCH)/.ready
	PYTHONPATH=$(CURDIR) $(TORCH)/bin/python -m pytest -q -n 2 -m "torch and not soak" tests/pytorch tests/compatibility

# Needs a Docker Engine, debootstrap, micromamba and root.
test-docker: .venv/.dev
	$(BIN)/pytest -q -m "docker and not soak"

# Needs Slurm, munge and root.
test-slurm: .venv/.dev
	$(BIN)/pytest -q -m slurm

# One of these needs what test-docker does, and some what test-torch does.
soak: .venv/.dev $(TORCH)/.ready
	$(BIN)/pytest -q -n 2 -m "soak and not torch"
	PYTHONPATH=$(CURDIR) $(TORCH)/bin/python -m pytest -q -n 2 -m "soak and torch" tests/pytorch

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p fabriclab
	$(BIN)/lint-imports

# ns-3 takes part if Debian's g++ and libns3-dev are installed.
bench: .venv/.core $(TORCH)/.ready
	$(BIN)/pip install --quiet --editable '.[bench]'
	for name in star bursts placements scale recording fidelity llm_cost availability_cost races; do $(BIN)/python benchmarks/$$name.py || exit; done
	$(TORCH)/bin/python benchmarks/training.py
	$(TORCH)/bin/python benchmarks/llama_step.py

.venv/.core: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fabriclab needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.dev: .venv/.core
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

# Every dependency is pinned to its lower bound, so the install fails if one has none or it does not exist.
$(LOWEST)/.ready: pyproject.toml tests/lower_bounds.py | .venv/.core
	rm -rf $(LOWEST)
	micromamba create --quiet -y -p $(CURDIR)/$(LOWEST) -c conda-forge python=3.11 pip
	$(LOWEST)/bin/python tests/lower_bounds.py > $(LOWEST)/pins.txt
	$(LOWEST)/bin/python -m pip install --quiet --constraint $(LOWEST)/pins.txt --editable '.[test]'
	@touch $@

$(TORCH)/.ready: pyproject.toml
	test -x $(TORCH)/bin/torchrun || micromamba create --quiet -y -p $(TORCH) -c conda-forge python=3.11 pytorch-cpu pip
	$(TORCH)/bin/pip install --quiet --editable '.[test]'
	@touch $@
