# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal
# The test files with these names, in whichever folders they are.
files = $(foreach name,$(1),$(wildcard tests/test_$(name).py tests/*/test_$(name).py))
OPTIMISED := $(call files,append_only autodiff buffer_loops cost custom_rules scans vmap)
DERIVATIVES := $(call files,autodiff buffer_loops custom_rules scans sharding solver_derivatives vmap)
RULES := $(call files,analyses append_only custom_rules jax_names lane_mixing like_lax parameters rewrite rule_collectives unknown_primitives)
SAMPLE := $(call files,autodiff buffer_errors custom_rules jax_names layers like_lax rewrite rule_collectives stored unreduced vmap)
SEEDS ?= 0:1000

.PHONY: demo examples test test-heavy test-slow test-optimised test-in-place test-next-jax test-sample test-gpu-plans test-gpu-build test-clients fuzz lint docs bench test-package clean

demo: $(VENV)/.examples
	$(BIN)/python -m examples.sunspots

examples: demo $(VENV)/.clients
	$(BIN)/python -m examples.ode
	$(BIN)/python -m examples.relaxation
	$(BIN)/python -m examples.regulariser
	$(BIN)/python -m examples.waves
	$(BIN)/python -m examples.decode
	$(BIN)/python -m examples.robot

test: $(VENV)/.test
	$(PYTEST) -m "not slow and not heavy" $(ARGS)

test-heavy: $(VENV)/.test
	$(PYTEST) -m "heavy and not slow" $(ARGS)

test-slow: $(VENV)/.test
	$(PYTEST) -m slow $(ARGS)

test-optimised: $(VENV)/.test
	$(PYTEST) --optimised -m "not slow" $(OPTIMISED) $(ARGS)

test-in-place: $(VENV)/.test
	$(PYTEST) --optimised -m in_place $(ARGS)

test-next-jax: $(VENV)/.test
	JAX_CUSTOM_VJP3=1 JAX_CUSTOM_JVP3=1 JAX_REMAT3=1 $(PYTEST) -m "not slow" $(RULES) $(ARGS)

test-sample: $(VENV)/.test
	$(PYTEST) -m "not slow" $(SAMPLE) $(ARGS)

test-gpu-plans: $(VENV)/.test
	$(PYTEST) --tuned-for gpu -m "not slow" $(DERIVATIVES) $(ARGS)

test-gpu-build: .venv-gpu/.cuda
	.venv-gpu/bin/python -m pytest -q -n 2 --noconftest -o addopts= tests/gpu_build.py $(ARGS)

test-clients: $(VENV)/.test $(VENV)/.clients
	$(PYTEST) tests/clients.py $(ARGS)

fuzz: $(VENV)/.test
	SEEDS=$(SEEDS) $(PYTEST) tests/fuzz $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

docs: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build --strict

bench: $(VENV)/.test $(VENV)/.clients $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

test-package: $(VENV)/.dev
	$(BIN)/python -m tests.check_package

clean:
	rm -rf .venv .venv-* dist site examples/output

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The compiler alone, with no CUDA libraries. JAX has to be of the plugin's version.
.venv-gpu/.cuda: pyproject.toml
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --quiet --no-deps jax-cuda12-pjrt nvidia-cuda-nvcc-cu12
	version=$$(.venv-gpu/bin/pip show jax-cuda12-pjrt | sed -n 's/^Version: //p') && \
	.venv-gpu/bin/pip install --quiet --editable . pytest pytest-timeout pytest-xdist \
		jax==$$version jax-cuda12-plugin==$$version
	touch $@

$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
