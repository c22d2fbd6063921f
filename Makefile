PYTHON ?= python3
BIN := .venv/bin
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
# One more than two cores, since the operator's tests mostly wait.
TEST_WORKERS ?= 3

PYTHON_VERSION := $(file <.python-version)
# The oldest version that requires-python allows.
CUDA_PYTHON_VERSION := 3.12
CUDA_BIN := .venv-cuda/bin
GPU_PYTHON ?= $(CUDA_BIN)/python
GPU_SETUP := $(if $(filter $(CUDA_BIN)/python,$(GPU_PYTHON)),setup-cuda)
EXTRAS := cpu,dev
CUDA_EXTRAS := vllm,deepspeed,test

# uv and py-rattler, on $(PYTHON), which may be any version.
BOOTSTRAP := .cache/bootstrap
UV := $(BOOTSTRAP)/bin/uv

# uv's options for finding torch's CPU build. Empty if there is none, which selects PyPI's build.
TORCH_SOURCE ?= $(shell $(BOOTSTRAP)/bin/python -m scripts.find_cpu_torch $(PYTHON_VERSION))

.PHONY: setup setup-cuda lock crds lint test test-cpu-build test-cuda-build test-gpu \
	e2e e2e-up e2e-parallel e2e-serial soak limits demo down serve bench bench-gpu

setup: .venv/installed

setup-cuda: .venv-cuda/installed

$(UV):
	$(PYTHON) -m venv --clear $(BOOTSTRAP)
	$(BOOTSTRAP)/bin/pip install --quiet --constraint constraints.txt uv py-rattler

# An environment whose interpreter has been deleted is out of date.
$(BIN)/python $(CUDA_BIN)/python:

# Compiled bytecode takes ten seconds off every first start of vLLM.
.venv/installed: pyproject.toml constraints.txt overrides-cpu.txt .python-version $(BIN)/python | $(UV)
	$(BOOTSTRAP)/bin/python -m scripts.create_venv .venv $(PYTHON_VERSION)
	$(UV) pip install --python $(BIN)/python --compile-bytecode $(TORCH_SOURCE) \
		--constraints constraints.txt --overrides overrides-cpu.txt --editable '.[$(EXTRAS)]'
	@touch $@

.venv-cuda/installed: pyproject.toml constraints-cuda.txt $(CUDA_BIN)/python | $(UV)
	$(BOOTSTRAP)/bin/python -m scripts.create_venv .venv-cuda $(CUDA_PYTHON_VERSION)
	$(UV) pip install --python $(CUDA_BIN)/python \
		--constraints constraints-cuda.txt --editable '.[$(CUDA_EXTRAS)]'
	@touch $@

LOCK = $(UV) pip compile --quiet pyproject.toml --python-platform x86_64-manylinux_2_35 \
	--no-header --no-annotate $(if $(UPGRADE),--upgrade)

# constraints.txt serves every build of torch, and each build requires its own CUDA libraries.
lock: | $(UV)
	$(LOCK) --python-version $(PYTHON_VERSION) --extra $(EXTRAS) --overrides overrides-cpu.txt \
		--output-file constraints.txt
	sed -i -E '/^(nvidia|cuda)-/d' constraints.txt
	$(LOCK) --python-version $(CUDA_PYTHON_VERSION) --extra $(CUDA_EXTRAS) \
		--output-file constraints-cuda.txt

crds: setup
	$(BIN)/python -m llm_operator.api.crd llmservices >crds/llmservices.yaml
	cp crds/llmservices.yaml charts/llmservice/files/crd.yaml
	$(BIN)/python -m llm_operator.api.reference llmservices >docs/reference/resource.md
	$(BIN)/python -m llm_operator.api.crd llmpools >crds/llmpools.yaml
	cp crds/llmpools.yaml charts/llmservice/files/pool-crd.yaml
	$(BIN)/python -m llm_operator.api.reference llmpools >docs/reference/pool-resource.md
	$(BIN)/python -m llm_operator.api.crd llmusages >crds/llmusages.yaml
	cp crds/llmusages.yaml charts/llmservice/files/usage-crd.yaml
	$(BIN)/python -P core/llm_core/settings/reference.py docs/reference/settings.md

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint test-cuda-build test-cpu-build

test-cpu-build: setup
	$(BIN)/pytest --numprocesses $(TEST_WORKERS) --dist loadgroup --no-loadscope-reorder $(PYTEST_ARGS)

test-cuda-build: setup-cuda
	$(CUDA_BIN)/mypy --config-file tests/cuda_build/mypy.ini
	$(CUDA_BIN)/pytest tests/cuda_build
	$(CUDA_BIN)/pytest -m latest_transformers tests/runtime/families/test_loading.py \
		tests/runtime/engines/deepspeed/test_architectures.py

test-gpu: $(GPU_SETUP)
	$(GPU_PYTHON) -m pytest -m gpu tests/gpu tests/runtime/engines/deepspeed/test_gpu.py

e2e: setup
	$(MAKE) --jobs=1 e2e-up e2e-parallel e2e-serial

e2e-up: setup
	$(BIN)/python -m e2e up --nodes 2

e2e-parallel: setup
	$(BIN)/pytest --numprocesses 6 --dist loadfile e2e/scenarios/parallel

e2e-serial: setup
	$(BIN)/pytest e2e/scenarios/serial

soak: setup
	$(BIN)/python -m e2e soak

# The tests only wait, so each can have a process.
limits: setup
	$(BIN)/pytest --numprocesses 10 e2e/timeouts

demo: setup
	@$(BIN)/python -m e2e demo

down: setup
	@$(BIN)/python -m e2e down

serve: setup
	$(BIN)/run --model-path $(DEMO_MODEL)

bench: setup
	$(BIN)/python -m benchmarks $(BENCHMARKS)
ifndef BENCHMARKS
	$(BIN)/python -m benchmarks.router simulated real overhead logging
	$(BIN)/python -m benchmarks.tasks
	$(BIN)/python -m benchmarks.translated_routes
	$(BIN)/python -m benchmarks.operator_scale
	$(BIN)/python -m benchmarks.commands
	$(BIN)/python -m benchmarks.input_sizes
	$(BIN)/python -m benchmarks.download
	$(BIN)/python -m benchmarks.scale_from_zero
	$(BIN)/python -m benchmarks.pool_throughput
endif

bench-gpu: $(GPU_SETUP)
	$(GPU_PYTHON) -m benchmarks.gpu $(BENCHMARKS)

include images/images.mk
