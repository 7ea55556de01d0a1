PYTHON ?= python3
VENV ?= .venv
SHARED ?= $(or $(RADEDGE_SHARED),../shared)
GPU_PYTHON ?= 3.12
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check

.PHONY: demo test lint docs gpu-kit

demo: $(VENV)/.runtime
	$(BIN)/radedge demo $(ARGS)

test: $(VENV)/.ready
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.ready
	$(BIN)/python docs/write_commands.py

# What benchmarks/gpu.sh needs on a host with no network.
gpu-kit: $(VENV)/.ready
	rm -rf .gpu-kit
	$(BIN)/hatchling build --target wheel --directory .gpu-kit
	cd engines/demo-dbt && $(abspath $(BIN))/hatchling build --target wheel --directory $(CURDIR)/.gpu-kit
	$(PIP) download --quiet --no-deps --only-binary :all: --python-version $(GPU_PYTHON) --dest .gpu-kit \
		imagecodecs pydicom ultralytics-opencv-headless nvidia-nvimgcodec-cu13 nvidia-nvjpeg2k-cu13
	$(BIN)/python tests/support/gpu_kit.py pack $(SHARED) .gpu-kit $(GPU_PYTHON)
	rm .gpu-kit/*.whl

# The bundles are installed as copies, so a change to one installs it again.
$(VENV)/.runtime: pyproject.toml $(wildcard engines/demo-*/manifest.json)
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --quiet --editable . ./engines/demo-dbt
	touch $@

# Versions of NVIDIA's bindings that cannot share an environment each get a folder.
API_CHECK := $(PIP) install --quiet --no-deps --upgrade --target $(VENV)/api-check

$(VENV)/.ready: $(VENV)/.runtime tests/constraints.txt
	$(PIP) install --quiet --constraint tests/constraints.txt --editable '.[dev]'
ifeq ($(shell uname -sm),Linux x86_64)
	$(API_CHECK)/tensorrt-10.3 'tensorrt-cu12-bindings==10.3.0' || echo 'No TensorRT 10.3 for this Python: its check will skip.'
	$(API_CHECK)/tensorrt-11 'tensorrt-cu13-bindings>=11,<12'
	$(API_CHECK)/cuda-12 'cuda-bindings>=12.9,<13'
endif
	touch $@
