PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --editable '.[dev]'
# Scripts in .venv hold the folder's path, so a moved checkout is installed again too.
INSTALLED := .venv/installed-$(firstword $(shell (pwd -P; cat pyproject.toml constraints.txt) | cksum))
TOOLS := .venv/tools/installed-$(firstword $(shell cksum tests/k8s/install_tools.sh))
CLIENTS := .venv/clients/installed-$(firstword $(shell (pwd -P; cat examples/clients.txt) | cksum))
export UV_PYTHON_DOWNLOADS := never

.PHONY: setup serve demo test test-quick test-gpu lint models tools clients pin

setup: $(INSTALLED)

serve: setup
	@exec $(BIN)/headwatch serve $(ARGS)

demo: setup
	@VLLM_LOGGING_LEVEL=ERROR exec $(BIN)/python examples/demo.py $(ARGS)

# On the CPU: several servers run at once, and each would want a GPU of its own.
test: models
	@$(BIN)/python -m compileall -q analyzers pipelines serving
	CUDA_VISIBLE_DEVICES=-1 OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 \
		$(BIN)/pytest --numprocesses $(JOBS) --dist loadgroup --no-loadscope-reorder $(ARGS)

# It starts no server and no engine.
test-quick:
	@$(MAKE) --no-print-directory test \
		ARGS="--ignore=tests/system --ignore=tests/k8s -m 'not slow and not gpu' $(ARGS)"

test-gpu: setup
	HF_HUB_OFFLINE=1 $(BIN)/pytest -m gpu $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

models: setup
	@$(BIN)/python tests/support/models.py

# Programs for the tests of k8s/ and of S3, which are skipped without them.
tools: $(TOOLS)

# LiteLLM and LangChain, in an environment of their own. Their examples' tests are skipped without it.
clients: $(CLIENTS)

pin: setup
	$(INSTALL) --upgrade
	@(head -1 constraints.txt; $(BIN)/uv pip freeze --python $(BIN)/python --exclude-editable \
		| grep -v '^pip==') > .venv/constraints.txt
	@mv .venv/constraints.txt constraints.txt
	$(BIN)/python -m serving.engine.config
	@(head -1 examples/clients.txt; printf '%s\n' 'litellm[proxy]' langchain langchain-openai \
		| $(BIN)/uv pip compile - --universal --python-version 3.11 --no-header --no-annotate) \
		> .venv/clients.txt
	@mv .venv/clients.txt examples/clients.txt

# An install that was cut short leaves .venv/unfinished behind, and the next one starts afresh.
$(INSTALLED): $(if $(wildcard $(BIN)/headwatch),,missing)
	@$(PYTHON) -c 'import sys; sys.exit(not 11 <= sys.version_info.minor <= 14)' 2>/dev/null || { \
		echo "Headwatch needs Python 3.11 to 3.14, as vLLM does, and $(PYTHON) is another or missing:" \
			"install one and name it, as in make setup PYTHON=python3.12" >&2; exit 1; }
	@if [ -e .venv/unfinished ] || [ ! -x $(BIN)/python ]; then rm -rf .venv; fi
	@mkdir -p .venv && touch .venv/unfinished && rm -f .venv/installed-*
	@[ -x $(BIN)/python ] || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt uv
	$(INSTALL) --constraint constraints.txt
	@mv .venv/unfinished $@

$(TOOLS): | $(INSTALLED)
	tests/k8s/install_tools.sh "$(CURDIR)/.venv/tools"
	@touch $@

$(CLIENTS): | $(INSTALLED)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip sync --quiet --python $(@D)/bin/python examples/clients.txt
	@touch $@

.PHONY: missing
missing:
