PYTHON ?= python3
TORCH ?= 2.13.0
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

SOURCES := pyproject.toml setup.py $(wildcard engine/pd_engine/kernels/csrc/*)

# Runs a step of the set-up in silence, and shows all that it printed if it fails.
quietly = { $(1); } >.venv/setup.log 2>&1 || { cat .venv/setup.log >&2; exit 1; }

# Files are handed out whole, so that the tests in each can share a fleet, and in the order of
# their folders, so that the run ends with short ones.
PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder
ROUTINE := not soak and not vllm

.PHONY: run install generate lint check test test-timers test-others e2e bench soak test-vllm test-cpus test-gpu gpu-bundle clean

run: .venv/engine.stamp ## Serve a small model on this machine; FLAGS="--port 9000" moves it
	@exec $(BIN)/pdcluster up examples/smollm.yaml $(FLAGS)

install: .venv/dev.stamp ## Set up .venv for development

generate: install ## Rewrite the CRDs and the references that come from the code
	$(BIN)/python -m pd_operator.api.generate
	$(BIN)/python -m tests.support.http_reference

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint ## Lint, types and the quick tests, in about two minutes
	$(BIN)/pytest $(PARALLEL) -m '$(ROUTINE) and not timers and not slow'

# The tests with short timeouts spend most of their time waiting. The others use the cores
# meanwhile, at a lower priority so that they cannot make one of those timeouts expire.
test: lint ## Lint, types, unit, simulation and real-process tests
	@mkdir -p build
	@$(MAKE) --no-print-directory --jobs 2 --keep-going test-timers test-others; \
	  status=$$?; cat build/test-timers.log; exit $$status

test-timers:
	$(BIN)/pytest -m '$(ROUTINE) and timers' >build/test-timers.log 2>&1

test-others:
	nice -n 10 $(BIN)/pytest $(PARALLEL) -m '$(ROUTINE) and not timers'

e2e: install ## The dashboard, Prometheus and the packages; then the chart on a real Kubernetes
	$(BIN)/pytest e2e/local
	e2e/run

bench: install ## Benchmarks; choose some with BENCH="transformers"
	$(BIN)/python -m benchmarks $(BENCH)

soak: install ## The long fault runs; then an upgrade from release 0.1.0, and IPv6, on Kubernetes
	$(BIN)/pytest -m soak -s
	UPGRADE_FROM=1c13c14 e2e/run -m 'soak and not ipv6 and not restore'
	IP_FAMILY=6 e2e/run -m 'ipv6 or restore'

test-vllm: install ## The fleet and fault tests on real vLLM workers
	$(BIN)/python -m benchmarks.peer_install
	$(BIN)/pytest -m vllm -s tests/vllm

test-cpus: install ## The native kernels on emulated AVX-512, VNNI and NEON
	tools/other_cpus/run x86
	tools/other_cpus/run arm64

test-gpu: install ## The full check of this machine's GPU; FLAGS="--stage fleet" narrows it
	$(BIN)/pd-engine doctor --full --device cuda $(FLAGS)

gpu-bundle: install ## One archive in dist/ that runs the full check on a GPU host with no network
	$(BIN)/python tools/gpu_bundle/build.py dist

clean:
	rm -rf .venv build dist

# On Linux, PyPI's torch brings gigabytes of CUDA. Without a GPU, take the CPU build: from a wheel
# that pip already knows of, or else from PyTorch's index.
.venv/torch.stamp:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("pdcluster needs Python 3.11 or later; try: make PYTHON=python3.11")'
	@echo "Creating a Python environment in .venv"
	@$(PYTHON) -m venv .venv
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
	  echo "No GPU found, so installing the CPU build of torch"; \
	  $(call quietly,$(BIN)/pip install --no-deps --no-index 'torch==$(TORCH)+cpu' || \
	    $(BIN)/pip install --no-deps --index-url https://download.pytorch.org/whl/cpu 'torch==$(TORCH)'); \
	fi
	@touch $@

# The extra `dev` includes `engine`. pip leaves an editable project without bytecode, and where
# Python may not write any, each process of a fleet would compile the source again.
.venv/%.stamp: .venv/torch.stamp $(SOURCES)
	@echo "Installing pdcluster[$*] and compiling its kernels. This can take a few minutes: see .venv/setup.log"
	@$(call quietly,$(BIN)/pip install --editable '.[$*]' && $(BIN)/python -m compileall -q common engine operator)
	@echo "Installed"
	@touch $@ .venv/engine.stamp
