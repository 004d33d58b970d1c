# Every target sets up what it needs, in .venv. `make help` lists them.
PYTHON ?= python3
FUZZ_SECONDS ?= 300
VENV   := .venv
BIN    := $(VENV)/bin
PIP    := $(BIN)/python -m pip --disable-pip-version-check install --quiet
UV     := $(BIN)/python -m uv --quiet
PI     := build/pi

# On ARM, torch 2.10.0 uses instructions that a Raspberry Pi 4 lacks, and later ones bring CUDA.
ifeq ($(shell uname -sm),Linux aarch64)
TORCH := torch==2.9.1
endif

CORE_SOURCES := $(wildcard csrc/*/*.[ch]pp csrc/miracl/Cargo.* csrc/miracl/src/*.rs) setup.py
TFHE_SOURCES := $(wildcard tfhe-native/*.toml tfhe-native/Cargo.lock tfhe-native/src/*.rs)
PACKAGE      := $(shell find -L pcmm_torch -type f ! -name '*.pyc' ! -name '*.so') MANIFEST.in

NATIVE := $(MAKE) --no-print-directory -C tests/native
# A test that hangs prints its stack and fails, after ten minutes.
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
  --max-worker-restart 0 -o faulthandler_timeout=600 -o faulthandler_exit_on_timeout=true

.DEFAULT_GOAL := help
.PHONY: $(shell awk -F : '/^[a-z-]+:.*\#\# / { print $$1 }' Makefile)

help: ## list these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-19s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: $(VENV)/core.done $(VENV)/torch.done ## build the package and install it in .venv, with torch

demo: $(VENV)/core.done ## classify encrypted digits; needs no torch
	@$(BIN)/pcmm demo $(ARGS)

tfhe: $(VENV)/tfhe.done ## build the optional TFHE package; needs cargo

test: $(VENV)/extras.done $(VENV)/test.done ## run the tests
	$(PYTEST) $(ARGS)

test-slow: $(VENV)/extras.done $(VENV)/test.done $(VENV)/pretrained.done $(VENV)/release.done ## run the long tests: all of MNIST, real models, installing
	$(BIN)/pytest -m slow $(ARGS)

test-lower-bounds: $(VENV)/release.done ## test with the oldest dependencies allowed
	$(BIN)/python -m tests.release.lower_bounds $(ARGS)

native-tools: ## install, as root on Debian, the programs that the checks need
	apt-get update -qq
	DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends clang-19 doctest-dev \
	  g++-aarch64-linux-gnu iproute2 libclang-rt-19-dev llvm-19 nginx-light qemu-user strace valgrind > /dev/null

test-native: ## test the C++ core alone, then under the sanitizers
	+$(NATIVE) native sanitizers

test-arm: ## test neon and portable on an emulated Cortex-A76
	+$(NATIVE) arm

test-pi: $(VENV)/extras.done $(VENV)/test.done $(PI)/package.done ## run the package without torch on an emulated Raspberry Pi 4
	$(BIN)/pytest -m slow tests/release/test_raspberry_pi.py $(ARGS)

test-no-avx: $(VENV)/core.done ## test on an emulated x86-64 with no AVX
	+$(NATIVE) no-avx
	OPENBLAS_CORETYPE=Nehalem qemu-x86_64 -cpu Nehalem $(BIN)/python tests/native/baseline_cpu.py

test-constant-time: ## show that no branch or address depends on a secret
	+$(NATIVE) constant-time

fuzz-native: ## fuzz point decoding and stored programs, for FUZZ_SECONDS each
	+$(NATIVE) fuzz FUZZ_SECONDS=$(FUZZ_SECONDS)

fuzz: $(VENV)/extras.done $(VENV)/test.done $(VENV)/fuzz.done ## fuzz the Python parsers, likewise
	$(BIN)/python -m tests.fuzz --seconds $(FUZZ_SECONDS) $(ARGS)

lint: $(VENV)/extras.done $(VENV)/lint.done ## check the Python code's style, types and imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-native: $(VENV)/lint.done $(VENV)/build.done ## check the C++ and Rust code
	@$(BIN)/clang-format --dry-run --Werror $(wildcard csrc/*/*.[ch]pp tests/native/*.[ch]pp)
	@echo $(wildcard csrc/*/*.cpp tests/native/*.cpp) | xargs -n 1 -P 2 sh -c '$(BIN)/clang-tidy --quiet "$$0" -- \
	  -std=c++20 -Icsrc -idirafter $$(clang-19 -print-resource-dir)/include \
	  -Xclang -analyzer-config -Xclang mode=shallow $$($(BIN)/python -m pybind11 --includes | sed "s/-I/-isystem /g")'
	for crate in csrc/miracl tfhe-native; do \
	  (cd $$crate && cargo fmt --check && cargo clippy --quiet --release --locked --all-targets --all-features -- -D warnings) || exit; \
	done

bench: $(VENV)/core.done ## measure this machine, in under a minute
	@$(BIN)/pcmm bench $(ARGS)

bench-paper: build $(VENV)/bench.done ## reproduce the paper's tables and timings
	@$(BIN)/python -m benchmarks.paper $(ARGS)

bench-targets: build $(VENV)/bench.done ## measure the kernels and planners
	@$(BIN)/python -m benchmarks.targets $(ARGS)

bench-peers: $(VENV)/extras.done $(VENV)/bench.done .venv-peers/peers.done ## compare with SEAL, HEU, TenSEAL and phe
	@$(BIN)/python -m benchmarks.peers --all $(ARGS)

bench-seal: $(VENV)/extras.done $(VENV)/bench.done ## compare with SEAL alone, in about a minute
	@$(BIN)/python -m benchmarks.peers $(ARGS)

bench-footprint: $(VENV)/extras.done ## measure the time, memory and disk that the commands take
	@$(BIN)/python -m benchmarks.footprint $(ARGS)

bench-short-runs: $(VENV)/extras.done $(VENV)/test.done $(VENV)/pretrained.done ## measure clients that live for one row
	@$(BIN)/python -m benchmarks.short_runs $(ARGS)

bench-timing: build ## look for secrets in the time that calls take
	@$(BIN)/python -m benchmarks.timing $(ARGS)

clean: ## remove all that make has built
	rm -rf $(VENV) .venv-peers build dist *.egg-info pcmm_torch/*.so csrc/miracl/target tfhe-native/target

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

# pip would build the core again for each set of extras, and cannot leave torch out. So the package
# is installed alone, and its requirements are listed for pip: $1 picks them from the table `project`.
requirements = $(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
  print(*($1), sep="\n")' > $@.txt && $(PIP) --requirement $@.txt

$(VENV)/installed.done: $(CORE_SOURCES) pyproject.toml $(VENV)/settings
	@echo "Building pcmm_torch, which takes a minute or two."
	@$(call requirements,r for r in project["dependencies"] if not r.startswith("torch"))
	@PYTHONWARNINGS="ignore:Editable installation" $(PIP) --no-deps --editable .
	@touch $@

# As pip does for other packages. Where Python may not cache bytecode, each start would compile it.
$(VENV)/core.done: $(PACKAGE) $(VENV)/installed.done
	@$(BIN)/python -m compileall -q pcmm_torch
	@touch $@

$(VENV)/torch.done: pyproject.toml $(VENV)/venv.done
	@echo "Installing torch. The first time, that takes a few minutes."
	@$(call requirements,project["dependencies"]) $(TORCH)
	@touch $@

$(VENV)/extras.done: pyproject.toml | $(VENV)/core.done $(VENV)/torch.done
	@echo "Installing the extras."
	@$(call requirements,r for rs in project["optional-dependencies"].values() for r in rs if not r.startswith("pcmm")) $(TORCH)
	@touch $@

$(PI)/python.done: tests/release/emulated_pi.sh
	$< $(PI)
	@touch $@

# The command of docs/raspberry-pi.md, less two things that do not suit emulation: an environment
# of uv's own for the build, and compiling all bytecode, most of which is never used.
$(PI)/package.done: $(CORE_SOURCES) $(PACKAGE) pyproject.toml $(PI)/python.done $(VENV)/release.done
	rm -rf build/*.linux-aarch64-*
	$(UV) pip install --python $(PI)/venv --group build
	echo torch | PCMM_MIRACL=0 $(UV) pip install --excludes - '.[onnx,serve]' \
	  --python $(PI)/venv --no-build-isolation --reinstall-package pcmm-torch
	@touch $@

$(VENV)/tfhe.done: $(TFHE_SOURCES) $(VENV)/venv.done
	@echo "Building the TFHE package, which takes a few minutes."
	$(PIP) --force-reinstall --no-deps ./tfhe-native
	@touch $@

.venv-peers/peers.done: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	@touch $@

FORCE:
