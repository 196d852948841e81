PYTHON ?= python3
DEV := .venv/bin
DEMO := .venv-demo/bin
export ORT_DISABLE_TELEMETRY ?= 1
export HF_HUB_DISABLE_TELEMETRY ?= 1
# Packages are installed uncompiled, so without this every process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-full lint demo-export

demo: .venv-demo/installed
	$(DEMO)/ortdiffusion generate "Draw a dog" --steps 20 -m demo

test: .venv/installed
	OMP_NUM_THREADS=1 $(DEV)/pytest -q -n auto --maxprocesses 4 --dist loadfile

# Full-size models with random weights: see docs/development.md for what it takes.
test-full: .venv/installed
	$(DEV)/pytest -s -v -m full_size

lint: .venv/installed
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
	$(DEV)/lint-imports

demo-export: .venv/installed
	$(DEV)/ortdiffusion export models/demo-source -o ortdiffusion/demo --provider cpu --force

.venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	$(DEMO)/pip install -q -c constraints.txt -e ".[cpu]"
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(DEV)/pip install -q --no-compile -c constraints.txt -e ".[webgpu,export,dev]"
	touch $@
