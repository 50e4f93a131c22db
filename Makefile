PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

# Keeps glibc from handing memory back between steps, which makes timings steady.
STEADY := MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=20000000000

.PHONY: demo test bench sweep

demo: $(READY)
	$(STEADY) $(BIN)/python -m examples.demo $(MODEL)

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

bench: $(READY)
	$(STEADY) $(BIN)/python -m benchmarks $(WORKLOAD) $(ARGS)
ifndef WORKLOAD
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.planning
endif

sweep: $(READY)
	$(BIN)/python -m tests.operator_samples
	$(BIN)/python -m tests.random_programs 10000

# torchrec asks for the CUDA build of fbgemm, so it goes in without its dependencies.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt torch==2.13.0 -e ".[dev]"
	$(BIN)/pip install --quiet --no-deps torch==2.13.0 torchrec==1.8.0 fbgemm-gpu-cpu==1.8.0
	touch $@
