PYTHON ?= python3
PROMPT ?= Why is the sky blue?
export MODEL PROMPT ROLE

BIN := .venv/bin
TORCH_NEEDS := networkx setuptools sympy
INSTALLED := .venv/installed

.PHONY: install run node test test-compose test-systemd soak lint gpu-check bench lock

install: $(INSTALLED)

# torch stays out of the lock, because it has a build for each kind of machine.
$(INSTALLED): pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock torch==2.13.0
	$(BIN)/pip install --quiet --requirement requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

run: install
	@$(BIN)/cakectl run --temperature 0 --max-tokens 200 -- \
		"$${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" "$$PROMPT"

node:
	@scripts/node.sh

test: install
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(PYTEST_ARGS)

test-compose test-systemd: test-%: install
	$(BIN)/pytest -rs tests/deploy/check_$*.py $(PYTEST_ARGS)

soak: install
	$(BIN)/python -m tests.soak $(SOAK_ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

gpu-check: install
	$(BIN)/python -m benchmarks.gpu $(GPU_ARGS)

bench: install
	$(BIN)/python -m benchmarks $(BENCH_ARGS)

lock: install
	printf '%s\n' $(TORCH_NEEDS) | $(BIN)/uv pip compile pyproject.toml - --extra dev \
		--universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.lock $(LOCK_ARGS)
