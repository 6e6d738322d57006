PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 3000

BIN := .venv/bin
INSTALLED := .venv/installed
KERNELS := $(wildcard shard/shardline_shard/devices/cpu/kernels/*)
# Two workers share the cores, so their threads must sleep, not spin, while they wait.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: serve test test-slow test-install lint format proto bench bench-models test-tools clean

serve: $(INSTALLED)
	exec $(BIN)/shardline serve --model-id "$(MODEL)" --hostname 127.0.0.1 --port $(PORT) $(ARGS)

test: $(INSTALLED) test-tools
	$(PYTEST) $(ARGS)

# Many ranks, several hosts, and faults that take a deadline to show.
test-slow: $(INSTALLED)
	$(PYTEST) -m slow $(ARGS)

# Builds the wheel, and installs it and the git checkout into new environments.
test-install: $(INSTALLED)
	$(PYTEST) -m install $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

proto: $(INSTALLED)
	$(BIN)/python proto/generate.py

# make bench PEER=http://127.0.0.1:8080
bench: $(INSTALLED)
	$(BIN)/python -m tests.bench.race --model-id "$(MODEL)" $(if $(PEER),--peer "$(PEER)") $(ARGS)

# Loading memory, start-up times, int8 and the self-check's margins.
bench-models: $(INSTALLED)
	$(BIN)/python -m tests.bench.models $(ARGS)

bench-replicas bench-ceiling bench-pauses bench-soak: bench-%: $(INSTALLED)
	$(BIN)/python -m tests.bench.$* $(ARGS)

test-tools: $(INSTALLED)
	tests/install_tools.sh

clean:
	rm -rf .venv .tools build dist *.egg-info shard/shardline_shard/devices/cpu/*.so

$(INSTALLED): pyproject.toml setup.py constraints.txt $(KERNELS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[shard,dev]"
	touch $@
