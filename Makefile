PYTHON ?= python3
VENV ?= .venv
# Any torch from 2.8 will do. One that is already in the environment is kept.
TORCH ?= torch==2.13.0
VERSIONS ?= oldest newest-python newest-torch
VERSION_TESTS ?= $(addprefix tests/,scenarios hook checks cli cluster service settings wire agent)
# Arguments for pytest, such as -k crash.
NCCL_TESTS ?=
# The Python version of the machine that has the GPU.
GPU_PYTHON ?= 3.12
BENCHMARKS := verdict_time overhead step_time loaders worker_server analyze cluster compare
BIN := $(abspath $(VENV))/bin
# Tests spend much of their time waiting for jobs, so two run at once.
WORKERS ?= 2
PARALLEL = --numprocesses $(WORKERS) --dist worksteal
# These folders need more than `make setup` installs, and have targets of their own.
PYTEST = $(BIN)/pytest $(PARALLEL) $(addprefix --ignore tests/,deploy frameworks gpu nccl)
export PATH := $(BIN):$(PATH)

.PHONY: setup demo test test-all check test-nccl recordings test-gpu gpu-wheels test-frameworks test-versions bench soak stubs

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -c 'import torch' 2>/dev/null || scripts/install-torch $(BIN)/python '$(TORCH)'
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/stallwatch demo

test: setup
	$(PYTEST) -m 'not slow and not exhaustive'

test-all: test
	$(PYTEST) -m 'slow and not exhaustive' --durations 25

check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	PYTHON=$(PYTHON) scripts/generate-stubs --check

test-nccl: setup .venv-nccl/.ready .venv-nccl2/.ready
	$(BIN)/pytest $(PARALLEL) tests/nccl $(NCCL_TESTS)

recordings: setup .venv-nccl/.ready .venv-nccl2/.ready
	RECORD_TO=tests/recordings $(BIN)/pytest tests/nccl/test_scenarios.py tests/scenarios/test_faults.py::test_scenario

test-gpu:
	PYTHON=$(PYTHON) scripts/test-gpu

gpu-wheels:
	PYTHON=$(PYTHON) scripts/test-gpu --gather $(GPU_PYTHON)

.venv-%/.ready: pyproject.toml scripts/make-environment
	PYTHON=$(PYTHON) TORCH='$(TORCH)' scripts/make-environment $*
	touch $@

# DeepSpeed looks for ninja on the PATH.
test-frameworks: .venv-frameworks/.ready .venv-streaming/.ready
	PATH="$(CURDIR)/.venv-frameworks/bin:$$PATH" pytest tests/frameworks -k 'not streaming'
	.venv-streaming/bin/pytest tests/frameworks -k streaming

test-versions: $(VERSIONS:%=.venv-%/.ready) .venv-no-recorder/.ready
	for name in $(VERSIONS); do .venv-$$name/bin/pytest $(VERSION_TESTS) || exit; done
	.venv-no-recorder/bin/pytest tests/scenarios/test_no_recorder.py

bench: setup $(patsubst %,.venv-%/.ready,frameworks nccl nccl2 resiliency)
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done
	.venv-frameworks/bin/python -m benchmarks.recovery

soak: setup .venv-nccl/.ready .venv-nccl2/.ready
	failed=0; for name in chaos replay soak; do $(BIN)/python -m benchmarks.$$name || failed=1; done; exit $$failed

stubs:
	PYTHON=$(PYTHON) scripts/generate-stubs

include deploy.mk
