PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
READY_FOR_DEMO := $(VENV)/.ready-for-demo

# Keeps glibc from handing memory back between steps, which makes timings steady.
STEADY := MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=20000000000

.PHONY: demo lint check test test-device test-torch bench sweep notebooks

demo: $(READY_FOR_DEMO)
	$(STEADY) $(BIN)/python -m examples.demo $(MODEL)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

check: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m "not slow"

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal
	$(BIN)/python -m tests.standin
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal --device standin

# It uses the Python that is active, so that the torch under test is your own.
DEVICE ?= cuda

test-device:
	$(PYTHON) -m tests.device_check $(DEVICE) $(PART)

# The core tests against another torch: `make test-torch TORCH=2.14.1`.
CORE := api budget compat estimating/test_estimate.py fusion ir kernels live planner reconstructor rewrites runtime sizes tracer training \
	test_generated.py stacks/test_distributed.py
OTHER ?= build/torch-$(TORCH)

test-torch:
	$(if $(TORCH),,$(error Name a version, as in TORCH=2.14.1))
	$(PYTHON) -m venv $(OTHER)
	grep -v '^torch==' constraints.txt > $(OTHER)/constraints.txt
	$(OTHER)/bin/pip install --quiet -c $(OTHER)/constraints.txt "torch==$(TORCH)" psutil \
		transformers scipy expecttest pytest pytest-xdist
	$(OTHER)/bin/pip install --quiet --no-deps -e .
	OMP_NUM_THREADS=1 $(OTHER)/bin/pytest -n 2 $(CORE:%=tests/%)

notebooks: $(READY)
	$(BIN)/python notebooks/refresh.py

bench: $(READY)
	$(STEADY) $(BIN)/python -m benchmarks $(WORKLOAD) $(ARGS)
ifeq ($(WORKLOAD)$(ARGS),)
	$(STEADY) $(BIN)/python -m benchmarks.ragged
	$(STEADY) $(BIN)/python -m benchmarks --suite live
	$(STEADY) $(BIN)/python -m benchmarks --suite untraceable
	$(STEADY) $(BIN)/python -m benchmarks.thin
	$(STEADY) $(BIN)/python -m benchmarks.whole_step
	$(BIN)/python -m benchmarks.whole_step process
	$(BIN)/python -m benchmarks.estimates
	$(STEADY) $(BIN)/python -m benchmarks.fine_tuning
	$(STEADY) $(BIN)/python -m benchmarks --suite quantized
	$(STEADY) $(BIN)/python -m benchmarks --suite floors
	$(STEADY) $(BIN)/python -m benchmarks --suite chunking
	$(STEADY) $(BIN)/python -m benchmarks --suite inductor
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.fragmentation
	$(BIN)/python -m benchmarks.planning length large steadiness host-memory live-length new-sizes
	$(STEADY) $(BIN)/python -m benchmarks.planning first-call steady-plans
endif

sweep: $(READY)
	$(BIN)/python -m tests.operator_samples
	$(BIN)/python -m tests.random_programs 10000
	$(BIN)/python -m tests.random_sizes 2000
	$(BIN)/python -m tests.random_state 10000
	$(BIN)/pytest --sweep -m sweep
	$(BIN)/pytest --sweep -m sweep --device standin tests/estimating
	$(BIN)/python -m tests.stacks.causal_models
	$(BIN)/python -m tests.operator_samples live
	$(BIN)/python -m tests.random_programs 10000 0 live

$(READY_FOR_DEMO): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt torch==2.13.0 -e ".[demo]"
	touch $@

# torchrec asks for the CUDA build of fbgemm, so it goes in without its dependencies.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt torch==2.13.0 -e ".[dev]"
	$(BIN)/pip install --quiet --no-deps torch==2.13.0 torchrec==1.8.0 fbgemm-gpu-cpu==1.8.0
	touch $@
