PYTHON ?= python3
TORCH ?= 2.13.0
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

SOURCES := pyproject.toml setup.py $(wildcard engine/pd_engine/kernels/csrc/*)

.PHONY: run install generate lint test e2e bench soak test-gpu clean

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

test: lint ## Lint, types, unit, simulation and real-process tests
	$(BIN)/pytest

e2e: install ## The dashboard, Prometheus and the packages; then the chart on a real Kubernetes
	$(BIN)/pytest e2e/local
	e2e/run

bench: install ## Benchmarks; choose some with BENCH="transformers"
	$(BIN)/python -m benchmarks $(BENCH)

soak: install ## The long fault runs
	$(BIN)/pytest -m soak -s

test-gpu: install ## The CUDA checks and benchmark
	$(BIN)/pytest -m gpu -s tests/gpu

clean:
	rm -rf .venv build dist

# On Linux, PyPI's torch brings gigabytes of CUDA. Without a GPU, take the CPU build: from a wheel
# that pip already knows of, or else from PyTorch's index.
.venv/torch.stamp:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("pdcluster needs Python 3.11 or later; try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
	  echo "No GPU found: installing the CPU build of torch"; \
	  $(BIN)/pip install -q --no-deps --no-index 'torch==$(TORCH)+cpu' 2>/dev/null || \
	  $(BIN)/pip install --no-deps --index-url https://download.pytorch.org/whl/cpu 'torch==$(TORCH)'; \
	fi
	@touch $@

# The extra `dev` includes `engine`.
.venv/%.stamp: .venv/torch.stamp $(SOURCES)
	$(BIN)/pip install --editable '.[$*]'
	@touch $@ .venv/engine.stamp
