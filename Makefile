# Every target sets up its own environment in .venv on first use.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: random-steps stress census test lint demo bench xla endurance gpu kernels frameworks trainers timm
.PHONY: bench-8-bit install-test ranks arm versions oldest newest

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(READY)
	$(BIN)/python examples/finetune.py

bench: $(READY)
	$(BIN)/python -m benchmarks $(ONLY)

# Every installed optimizer class against its unfused self; ONLY="Lamb torch.optim" picks some.
census: $(READY)
	$(BIN)/python -m benchmarks.census $(ONLY)

# Thousands of random step functions, fused against plain, and of signals during steps.
random-steps: $(READY)
	$(BIN)/pytest -q -n 2 -m slow --timeout 1800 tests/fuse

# More random programs on every back end, and every built-in compiled for GPUs in every dtype.
kernels: $(READY)
	$(BIN)/pytest -q -m slow --timeout 1800 tests/backends tests/optim tests/gpu \
		--ignore tests/gpu/test_nccl.py

# Installs nothing: $(PYTHON) must have a CUDA build of torch, Triton, numpy and pytest.
gpu: export PYTHONPATH := src
gpu: export TRITON_INTERPRET := 0
gpu:
	$(PYTHON) -c "import sys, torch, triton; torch.cuda.is_available() or sys.exit('torch sees no GPU')"
	$(PYTHON) -m pytest -q tests/backends tests/gpu --ignore tests/backends/cpu \
		--ignore tests/backends/triton/test_compilation.py; \
	passed=$$?; $(PYTHON) -m benchmarks.gpu && exit $$passed

# The CPU kernels and the engine on 64-bit Arm, emulated. It needs Debian's qemu-user-static and
# mmdebstrap, and fetches Debian's arm64 Python and the aarch64 wheels.
ARM ?= .venv-arm
ARM_TESTS ?= tests/backends tests/engine/test_checks.py tests/engine/test_clipping.py \
	--ignore tests/backends/triton --ignore tests/backends/test_foreach.py -k "not foreach and not loop"
arm: $(ARM)/.ready
	PYTHONHOME=$(abspath $(ARM))/root/usr PYTHONPATH=$(abspath $(ARM))/packages \
		qemu-aarch64-static -L $(ARM)/root $(ARM)/root/usr/bin/python3 \
		-m pytest -q --timeout 1800 $(ARM_TESTS)

$(ARM)/.ready:
	rm -rf $(ARM)/root $(ARM)/packages && mkdir -p $(ARM)
	mmdebstrap --quiet --variant=extract --architectures=arm64 \
		--include=python3,libstdc++6,libgomp1 bookworm $(ARM)/root
	$(ARM_PIP) --no-deps torch==2.9.1
	$(ARM_PIP) filelock jinja2 networkx sympy $(DEPENDENCIES) pytest pytest-timeout
	touch $@

ARM_PIP = $(PYTHON) -m pip install -q --target $(ARM)/packages --only-binary :all: \
	--python-version 3.11 $(foreach tag,_2_28 _2_27 2014,--platform manylinux$(tag)_aarch64)
DEPENDENCIES := bytecode fsspec llvmlite numpy safetensors typing-extensions zlib-ng

# The oldest and the newest Python, torch and llvmlite that pyproject.toml admits. Each environment
# takes about 7 GB. Left out are the tests that need frameworks, servers or several processes.
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14
VERSIONS_VENV ?= .venv-
VERSIONS_TESTS ?= $(addprefix tests/,torch_internals trace program backends engine optim precision \
	backward fuse released) --ignore tests/fuse/test_sharded.py
oldest: BASE = $(OLDEST_PYTHON)
oldest: PINS = torch==2.9.0 llvmlite==0.44.0 numpy==1.24.0 bytecode==0.17.0
newest: BASE = $(NEWEST_PYTHON)
newest: PINS = --upgrade torch
versions: oldest newest
oldest newest:
	test -x $(VERSIONS_VENV)$@/bin/pip || $(BASE) -m venv $(VERSIONS_VENV)$@
	$(VERSIONS_VENV)$@/bin/pip install -q $(PINS) $(DEPENDENCIES) \
		expecttest psutil pytest pytest-timeout tensorboardX transformers
	$(VERSIONS_VENV)$@/bin/pip install -q --no-deps pytorch-lamb==1.0.0 pytorch-ranger \
		$(shell grep -E '^(came-pytorch|prodigyopt|pytorch_optimizer|torch-optimizer)==' requirements-dev.txt)
	$(VERSIONS_VENV)$@/bin/python -m pytest -q $(VERSIONS_TESTS)

# torch-xla pins an older torch, so it gets an environment of its own.
XLA_VENV ?= .venv-xla
xla:
	test -x $(XLA_VENV)/bin/pip || $(PYTHON) -m venv $(XLA_VENV)
	$(XLA_VENV)/bin/pip install -q torch==2.9.0 torch-xla==2.9.0 transformers==5.27.1 \
		$(DEPENDENCIES) pytest pytest-timeout
	$(XLA_VENV)/bin/python -m pytest -q -s -m slow tests/move/test_xla.py

# Long random training scripts, 100,000 steps, a signal at every bytecode, a 9 GB tensor, and every
# optimizer inside backward.
stress: $(READY)
	$(BIN)/pytest -q -m slow --timeout 1800 tests/stress tests/test_signals.py tests/backward

# Saves killed at random moments: on a disk, from two clients (needs bindfs and FUSE) and to an S3
# server. And loads of damaged checkpoints.
endurance: $(READY)
	$(BIN)/pytest -q -s -m slow --timeout 1800 tests/checkpoint

# Saved on N ranks and resumed on M for all pairs, every installed optimizer sharded, and torchrun.
ranks: $(READY)
	$(BIN)/pytest -q -m slow --timeout 1800 tests/shard tests/ranks tests/gpu/test_nccl.py

# Every optimizer in every framework on two ranks, inductor, and a killed fine-tune of distilgpt2.
frameworks: $(READY) trainers timm
	$(BIN)/pytest -q -m slow tests/integrations --ignore tests/integrations/test_install.py \
		--ignore tests/integrations/test_timm.py

# timm needs torchvision, which works only with its own build of torch.
TIMM_VENV ?= .venv-timm
timm:
	test -x $(TIMM_VENV)/bin/pip || $(PYTHON) -m venv $(TIMM_VENV)
	$(TIMM_VENV)/bin/pip install -q torch==2.14.1 torchvision==0.29.1 timm==1.0.32 \
		bytecode llvmlite zlib-ng pytest pytest-timeout
	$(TIMM_VENV)/bin/python -m pytest -q -m slow tests/integrations/test_timm.py

# Checkpoints that the other trainers and libraries really write. Offline, or bitsandbytes would
# look for kernels on the hub.
TRAINERS := $(VENV)/trainers
trainers: $(TRAINERS)/.ready
	HF_HUB_OFFLINE=1 PYTHONPATH=$(abspath $(TRAINERS)) $(BIN)/pytest -q -m slow tests/trainers

# The benchmarks of 8-bit state, with bitsandbytes and torchao beside ours.
bench-8-bit: $(TRAINERS)/.ready
	PYTHONPATH=$(abspath $(TRAINERS)) $(BIN)/python -m benchmarks narrow accuracy

$(TRAINERS)/.ready: requirements-trainers.txt | $(READY)
	rm -rf $(TRAINERS)
	DS_BUILD_OPS=0 $(BIN)/pip install -q --no-deps --target $(TRAINERS) -r requirements-trainers.txt
	touch $@

# A wheel of the working tree, and the last commit by its git URL, each into a clean environment.
install-test: $(READY)
	PYTHON="$(PYTHON)" TORCH="$(TORCH)" $(BIN)/pytest -q -s --tb=short -m slow tests/integrations/test_install.py

$(READY): pyproject.toml requirements-dev.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q -e . -r requirements-dev.txt
	$(BIN)/pip install -q --no-deps pytorch-lamb==1.0.0
	touch $@
