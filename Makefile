# Every target sets up what it needs, in .venv. `make help` lists them.
PYTHON ?= python3
VENV   := .venv
BIN    := $(VENV)/bin
PIP    := $(BIN)/python -m pip --disable-pip-version-check install --quiet

# From 2.11 on, torch brings gigabytes of CUDA with it on ARM too, which a Raspberry Pi cannot use.
ifeq ($(shell uname -sm),Linux aarch64)
TORCH := "torch<2.11"
endif

CORE_SOURCES := $(wildcard csrc/*/*.[ch]pp csrc/miracl/Cargo.* csrc/miracl/src/*.rs) setup.py
TFHE_SOURCES := $(wildcard tfhe-native/*.toml tfhe-native/Cargo.lock tfhe-native/src/*.rs)

.DEFAULT_GOAL := help
.PHONY: help build demo test test-slow lint tfhe bench bench-paper bench-targets bench-peers clean

help: ## list these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-15s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: $(VENV)/core.done ## build the package and install it in .venv

demo: build ## classify encrypted digits
	$(BIN)/pcmm demo $(ARGS)

test: $(VENV)/extras.done $(VENV)/test.done ## run the tests
	$(BIN)/pytest $(ARGS)

test-slow: $(VENV)/extras.done $(VENV)/test.done $(VENV)/pretrained.done ## run the long tests, which download models
	$(BIN)/pytest -m slow $(ARGS)

lint: $(VENV)/extras.done $(VENV)/lint.done ## check the Python code's style, types and imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

tfhe: $(VENV)/tfhe.done ## build the optional TFHE package; needs cargo

bench: build ## measure this machine, in under a minute
	$(BIN)/pcmm bench $(ARGS)

bench-paper: build $(VENV)/bench.done ## reproduce the paper's tables and timings
	$(BIN)/python -m benchmarks.paper $(ARGS)

bench-targets: build $(VENV)/bench.done ## measure the kernels and planners
	$(BIN)/python -m benchmarks.targets $(ARGS)

bench-peers: build $(VENV)/bench.done .venv-peers/peers.done ## compare with HEU, TenSEAL, phe and SEAL
	$(BIN)/python -m benchmarks.peers $(ARGS)

clean: ## remove all that make has built
	rm -rf $(VENV) .venv-peers build dist *.egg-info pcmm_torch/*.so tfhe-native/target

$(VENV)/venv.done:
	@$(PYTHON) -c 'import sys; sys.exit("pcmm_torch needs Python 3.11 or later; set PYTHON to one." if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1"
	@touch $@

# A dependency group of pyproject.toml.
$(VENV)/%.done: pyproject.toml $(VENV)/venv.done
	$(PIP) --group $* $(TORCH)
	@touch $@

# Holds the build's settings, and changes only with them.
$(VENV)/settings: $(VENV)/venv.done FORCE
	@echo "$(PCMM_MIRACL) $(PCMM_WERROR) $(CXX)" | cmp -s - $@ || echo "$(PCMM_MIRACL) $(PCMM_WERROR) $(CXX)" > $@

$(VENV)/core.done: $(CORE_SOURCES) pyproject.toml $(VENV)/settings
	@echo "Building pcmm_torch. The first build downloads torch, and takes a few minutes."
	$(PIP) --editable . $(TORCH)
	@touch $@

# Installing extras through pip would build the core again, so their names are read off it.
$(VENV)/extras.done: pyproject.toml | $(VENV)/core.done
	$(BIN)/python -c 'import tomllib; \
	  extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; \
	  print(*(r for rs in extras.values() for r in rs if not r.startswith("pcmm")), sep="\n")' > $@.txt
	$(PIP) --requirement $@.txt $(TORCH)
	@touch $@

$(VENV)/tfhe.done: $(TFHE_SOURCES) $(VENV)/venv.done
	@echo "Building the TFHE package, which takes about ten minutes of one core."
	$(PIP) --force-reinstall --no-deps ./tfhe-native
	@touch $@

.venv-peers/peers.done: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	@touch $@

FORCE:
