PYTHON ?= python3
DEV := .venv/bin
DEMO := .venv-demo/bin
PYTEST := OMP_NUM_THREADS=1 $(DEV)/pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
export ORT_DISABLE_TELEMETRY ?= 1
export HF_HUB_DISABLE_TELEMETRY ?= 1
# Packages are installed uncompiled, so without this every process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-studies test-cuda test-arm test-full lint demo-export bench bench-waits node-client trained-t5 published-vaes

demo: .venv-demo/installed
	$(DEMO)/ortdiffusion generate "Draw a dog" --steps 20 -m demo

# With STUDIES=1 it runs those too, which is quicker than both targets since they share exports.
test: .venv/installed
	$(PYTEST) -m "not full_size $(if $(STUDIES),,and not study)"

test-quick: .venv/installed
	$(PYTEST) -m "not study and not slow" tests/test_*.py \
	  $(addprefix tests/,batch cli imaging interop onnxgraph runtime serve weights) \
	  tests/export/models/test_families.py tests/export/models/test_flux2.py

test-studies: .venv/installed
	$(PYTEST) -m study

# The packages of examples/node, without which `make test` skips that client.
node-client: examples/node/node_modules/installed
examples/node/node_modules/installed: examples/node/package.json examples/node/package-lock.json
	cd examples/node && ONNXRUNTIME_NODE_INSTALL=skip npm ci --no-audit --no-fund
	touch $@

# A small trained T5. Its tests skip unless ORTDIFFUSION_T5 names this folder.
trained-t5: models/flan-t5-small/downloaded
models/flan-t5-small/downloaded: | .venv/installed
	$(DEV)/hf download google/flan-t5-small --quiet --local-dir $(@D) \
	  config.json model.safetensors special_tokens_map.json tokenizer.json tokenizer_config.json
	touch $@

# SD's and SDXL's VAEs. Their tests skip unless ORTDIFFUSION_VAES names this folder.
published-vaes: models/published-vaes/downloaded
models/published-vaes/downloaded: | .venv/installed
	$(DEV)/hf download stabilityai/sd-vae-ft-mse --quiet --local-dir $(@D)/sd \
	  config.json diffusion_pytorch_model.safetensors
	$(DEV)/hf download stabilityai/sdxl-vae --quiet --local-dir $(@D)/sdxl \
	  config.json diffusion_pytorch_model.safetensors sdxl_vae.safetensors
	touch $@

# The real CUDA provider over libraries that compute nothing: see docs/internals/cuda.md.
test-cuda: test-cuda-oldest test-cuda-newest
test-cuda-%: .venv/installed
	OMP_NUM_THREADS=1 $(DEV)/python tests/cuda/dry_run.py --wheel $* pytest -q tests/cuda

# The kernels for ARM, under qemu-user: see docs/internals/kernels.md.
test-arm: .venv/installed
	tests/arm/run -q tests/runtime/kernels/test_values.py tests/runtime/kernels/test_matrices.py -k "not plain"

# Full-size models with random weights: see docs/development.md for what it takes.
test-full: .venv/installed
	$(DEV)/pytest -s -v -m full_size

# BENCH_MODEL is a diffusers folder. By default it is made from SD 1.5's configs, with random weights.
BENCH_MODEL ?= models/sd15-random
BENCH_TAESD ?= models/taesd-random
BENCH_WORK := models/.bench
SPEED = $(DEV)/python -m benchmarks.speed $(BENCH_MODEL) --openvino-python .venv-openvino/bin/python --work $(BENCH_WORK)
bench: .venv/bench-installed .venv-openvino/installed $(BENCH_MODEL) $(BENCH_TAESD)
	rm -rf $(BENCH_WORK)
	$(DEV)/python -m benchmarks.start
	$(SPEED) $(BENCH_FLAGS)
	$(SPEED) --steps 4 --guidance 1 --taesd $(BENCH_TAESD) --output samples/bench/few-steps $(BENCH_FLAGS)
	rm -rf $(BENCH_WORK)

bench-waits: .venv/bench-installed
	$(DEV)/python -m benchmarks.waits $(BENCH_WORK) $(BENCH_FLAGS)
	rm -rf $(BENCH_WORK)

models/%-shallow: models/%-random
	$(DEV)/python -m benchmarks.shallow $< $@

models/%-random: | .venv/installed
	@test -d "$(ORTDIFFUSION_TEST_DATA)/model-configs/$*" || { echo "Set BENCH_MODEL and BENCH_TAESD to diffusers folders, or ORTDIFFUSION_TEST_DATA as docs/development.md says."; exit 2; }
	rm -rf $@.partial
	$(DEV)/python -m tests.support.checkpoints "$(ORTDIFFUSION_TEST_DATA)/model-configs/$*" $@.partial
	mv $@.partial $@

lint: .venv/installed
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
	$(DEV)/lint-imports

demo-export: .venv/installed
	$(DEV)/ortdiffusion export models/demo-source -o ortdiffusion/demo --precision fp32 --provider cpu --force
	$(DEV)/ortdiffusion export models/demo-canny-source -o ortdiffusion/demo-canny --provider cpu --target portable --force

.venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	$(DEMO)/pip install -q -c constraints.txt -e ".[cpu]"
	touch $@

.venv-openvino/installed .venv-qnn/installed: .venv-%/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install -q --no-compile -c constraints.txt -e ".[$*]"
	touch $@

# OpenVINO and NNCF come without their dependencies, since one of those sends usage reports.
# stable-diffusion.cpp is compiled for this CPU, which takes a C++ compiler and some minutes.
.venv/bench-installed: .venv/installed
	$(DEV)/pip install -q -c constraints.txt matplotlib onnxscript ninja pydot scikit-learn tabulate
	$(DEV)/pip install -q -c constraints.txt --no-deps openvino nncf
	CMAKE_ARGS="-DGGML_NATIVE=ON -DSD_WEBP=OFF -DSD_WEBM=OFF" $(DEV)/pip install -q -c constraints.txt --no-cache-dir stable-diffusion-cpp-python
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(DEV)/pip install -q --no-compile -c constraints.txt -e ".[webgpu,export,serve,ray,xlsx,canny,heic,dev]"
	touch $@
