PYTHON ?= python3
# One target to build alone, such as sm_90a. Other tools set this name in the environment, so that is ignored.
TARGET :=
PACKAGE ?= $(or $(TARGET),default)
AMD ?= $(or $(TARGET),gfx1030 gfx942)
BIN := .venv/bin
NIX := PATH="$(CURDIR)/$(BIN):$$PATH" scripts/with-nix
# Outside git, Nix would copy the whole folder into the store, .venv and all. Inside, it needs a checkout that git trusts,
# at a path that is also a valid URL. In each of the other cases it gets a copy of the sources.
IN_GIT := $(shell test -e .git && git rev-parse 2>/dev/null && pwd -P | LC_ALL=C grep -x '[A-Za-z0-9/._-]*')
FLAKE := $(if $(IN_GIT),.,path:./build/flake)

.PHONY: qualify emulate test quick lint check reproduce build prefetch lock llvm mamba-ssm vllm setup

qualify: build
	$(BIN)/ssd-qualify run $(ARGS)

emulate: build llvm
	for target in $(AMD); do $(BIN)/ssd-qualify run --suite emulator --target $$target $(ARGS) || exit; done

test: build llvm mamba-ssm
	$(NIX) $(BIN)/pytest $(ARGS)

quick: build llvm mamba-ssm
	OMP_NUM_THREADS=1 $(NIX) $(BIN)/pytest --quick --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python nix/actionlint.py -config-file .github/actionlint.yaml .github/workflows/*.yml

check: prefetch
	$(NIX) nix flake check --print-build-logs $(FLAKE)

reproduce: prefetch
	$(NIX) scripts/reproduce '$(FLAKE)#$(PACKAGE)'

build: prefetch
	$(NIX) nix build '$(FLAKE)#$(PACKAGE)'

prefetch: setup
ifneq ($(FLAKE),.)
	rm -rf build/flake && mkdir -p build/flake
	cp -R flake.nix flake.lock build.toml nix csrc torch-ext harness build/flake
endif
	$(NIX) nix run '$(FLAKE)#prefetch'

lock: setup
	$(NIX) $(BIN)/python nix/update_lock.py

llvm: setup
	$(BIN)/python nix/llvm.py $(BIN)

# Only its Python, and off the import path, so that it changes no other test. With this variable, its absence fails.
test quick: export SSD_KERNELS_MAMBA_SSM := .venv/mamba-ssm
mamba-ssm: .venv/mamba-ssm/mamba_ssm

.venv/mamba-ssm/mamba_ssm: | setup
	MAMBA_SKIP_CUDA_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE $(BIN)/python -m pip install --quiet --no-deps \
		--no-build-isolation --target $(@D) mamba-ssm==2.3.2.post1

vllm: setup
	$(BIN)/python scripts/fetch_vllm.py

setup: .venv/ready

.venv/ready: pyproject.toml scripts/setup_venv.py
	$(PYTHON) scripts/setup_venv.py
	touch $@
