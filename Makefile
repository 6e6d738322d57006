PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 3000

BIN := .venv/bin
INSTALLED := .venv/installed
XLA := .tools/xla
TPU := .tools/tpu
FLOORS := .tools/floors
# For an install that only adds libraries. The kernels take a minute to compile, and are left as they are.
NO_KERNELS := CC=false
KERNELS := $(wildcard shard/shardline_shard/ops/cpu/kernels/*)
# Two workers share the cores, so their threads must sleep, not spin, while they wait.
PYTEST := OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: serve test test-slow test-families test-install test-floors test-deploy test-images test-deployments test-clients test-xla test-tpu test-builds trial lint format proto bench bench-models test-tools clean

serve: $(INSTALLED)
	exec $(BIN)/shardline serve --model-id "$(MODEL)" --hostname 127.0.0.1 --port $(PORT) $(ARGS)

test: $(INSTALLED) test-tools
	$(PYTEST) $(ARGS)

# Many ranks, several hosts, and faults that take a deadline to show.
test-slow: $(INSTALLED)
	$(PYTEST) -m slow $(ARGS)

# Every family with every feature, on the CPU and on the stand-ins for the other devices.
test-families: $(INSTALLED)
	$(PYTEST) -m "" -k every_family tests/shard $(ARGS)

# Builds the wheel, and installs it and the git checkout into new environments.
test-install: $(INSTALLED)
	$(PYTEST) -m install $(ARGS)

# What speaks gRPC, on the oldest grpcio, protobuf and OpenTelemetry that pyproject.toml allows.
test-floors: $(FLOORS)/installed test-tools
	PYTHONPATH="$(CURDIR)/$(FLOORS)" $(PYTEST) tests/floors/at_the_floors.py \
	  tests/shard/test_protocol.py tests/shard/test_tgi_protocol.py $(ARGS)

# Five reported deployments and the large layouts, on stand-ins for the vendors' runtimes.
test-deployments: $(INSTALLED)
	$(PYTEST) -m deployments $(ARGS)

# The files in deploy/, by running what they say.
test-deploy: .venv/deploy
	tests/install_deploy_tools.sh
	$(PYTEST) -m deploy $(ARGS)

# Builds the `router` and `cpu` images with buildah, and runs them. Needs root.
test-images: $(INSTALLED)
	tests/install_deploy_tools.sh images
	$(PYTEST) -m images $(ARGS)

# Other projects' clients and test tools, against a running server.
test-clients: .venv/clients
	$(PYTEST) -m clients $(ARGS)

# Real torch-xla on its CPU device, with and without functionalisation.
test-xla: $(XLA)/installed
	$(MAKE) --jobs 2 --output-sync test-xla-0 test-xla-1

# A process can set up XLA's devices only once, so each file has its own.
test-xla-0 test-xla-1: test-xla-%:
	for file in $(or $(XLA_FILES_$*),tests/xla/test_*.py); do \
	  XLA_DISABLE_FUNCTIONALIZATION=$* OMP_NUM_THREADS=1 \
	    $(XLA)/bin/pytest -m "not slow" $$file $(ARGS) || exit; \
	done

# The real TPU compiler, with no network, since libtpu would look for a cloud's metadata server.
test-tpu: $(XLA)/installed $(TPU)/installed
	$(XLA)/bin/python -m tests.tpu.export build/tpu $(ARGS)
	unshare --net --map-root-user $(TPU)/bin/python -m tests.tpu.compile build/tpu

# The CPU kernels as Clang builds them, and for Arm under an emulator.
test-builds: $(INSTALLED) test-tools
	tests/other_builds.sh

# Checks and times the CUDA path. It installs nothing: PYTHON must have torch, Triton and transformers.
trial:
	$(PYTHON) -m tests.trial $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

proto: $(INSTALLED)
	$(BIN)/python proto/generate.py

# make bench MODEL=dense PEERS="llama.cpp=http://127.0.0.1:8080"
bench: $(INSTALLED)
	$(BIN)/python -m tests.bench.race --model-id "$(MODEL)" $(PEERS:%=--peer %) $(ARGS)

# Loading memory, start-up times, int8 and the self-check's margins.
bench-models: $(INSTALLED)
	$(BIN)/python -m tests.bench.models $(ARGS)

BENCHES := replicas ceiling pauses soak costs host gaps growth sampling templates adapters padding \
  accuracy steps neighbours
$(BENCHES:%=bench-%): bench-%: $(INSTALLED)
	$(BIN)/python -m tests.bench.$* $(ARGS)

bench-xla: $(XLA)/installed
	$(XLA)/bin/python -m tests.xla.host_time

test-tools: $(INSTALLED)
	tests/install_tools.sh

clean:
	rm -rf .venv .tools build dist *.egg-info shard/shardline_shard/ops/cpu/*.so

$(INSTALLED): pyproject.toml setup.py constraints.txt $(KERNELS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[shard,dev]"
	touch $@

.venv/deploy: $(INSTALLED)
	$(NO_KERNELS) $(BIN)/pip install --constraint constraints.txt --editable ".[test-deploy]"
	touch $@

# text-generation pins an old huggingface-hub, which it does not need.
.venv/clients: $(INSTALLED)
	$(NO_KERNELS) $(BIN)/pip install --constraint constraints.txt --editable ".[clients]"
	$(BIN)/pip install --no-deps text-generation==0.7.0
	touch $@

# They shadow the versions in .venv, so torch need not be installed again.
$(FLOORS)/installed: $(INSTALLED)
	rm -rf $(FLOORS)
	$(BIN)/pip install --no-warn-conflicts --target $(FLOORS) \
	  $$(sed -nE 's/^ +"((grpcio|opentelemetry|protobuf).*)>=(.*)",/\1==\3/p' pyproject.toml)
	touch $@

# PyPI's torch 2.9 needs gigabytes of CUDA libraries, and conda-forge's does not.
$(XLA)/installed: pyproject.toml
	test -x $(XLA)/bin/pip || micromamba create --quiet --yes --prefix "$(CURDIR)/$(XLA)" \
	  --channel conda-forge python=3.11 pip "pytorch=2.9.1=cpu_generic*"
	$(NO_KERNELS) $(XLA)/bin/pip install --editable ".[shard]" torch-xla==2.9.0 \
	  $$(grep ^transformers constraints.txt) hypothesis peft pytest pytest-asyncio pytest-timeout
	touch $@

# The libtpu that torch-xla 2.9 pins.
$(TPU)/installed:
	$(PYTHON) -m venv $(TPU)
	$(TPU)/bin/pip install jax==0.7.1 libtpu==0.0.21 requests
	touch $@
