PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 3000

BIN := .venv/bin
INSTALLED := .venv/installed
KERNELS := $(wildcard shard/shardline_shard/devices/cpu/kernels/*)

.PHONY: serve test test-install lint format proto bench bench-models test-tools clean

serve: $(INSTALLED)
	exec $(BIN)/shardline serve --model-id "$(MODEL)" --hostname 127.0.0.1 --port $(PORT) $(ARGS)

test: $(INSTALLED) test-tools
	$(BIN)/pytest $(ARGS)

# Builds the wheel, and installs it and the git checkout into new environments.
test-install: $(INSTALLED)
	$(BIN)/pytest -m slow $(ARGS)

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

test-tools: $(INSTALLED)
	tests/install_tools.sh

clean:
	rm -rf .venv .tools build dist *.egg-info shard/shardline_shard/devices/cpu/*.so

$(INSTALLED): pyproject.toml setup.py constraints.txt $(KERNELS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[shard,dev]"
	touch $@
