PYTHON ?= python3
VENV ?= .venv
EXPERIMENT ?= qat_vs_float
ARGS ?=
# A plain `make report` trains the tiny example for less time, and times each of its forms
# for at most 0.6 s, which is hundreds of calls for the ONNX files. Every sample is still scored.
QUICK := model.train.epochs=4 ++stages.qat.steps=20 ++stages.timing.max_seconds=0.6
ifeq ($(strip $(EXPERIMENT) $(ARGS)),qat_vs_float)
override ARGS := $(QUICK)
endif
TEST_WORKERS ?= 2
PEERS_VENV ?= .venv-peers
# The folder of llama.cpp's programs, for bench-peers.
LLAMA_CPP ?=
# The folder of public data that the benchmarks read: see docs/benchmarks.md.
export BENCH_DATA := $(DATA)
BIN := $(VENV)/bin
# For tests and benchmarks, which may import onnxruntime before quantscope.
export ORT_DISABLE_TELEMETRY ?= 1

.PHONY: report install test test-quick lint bench bench-peers check-install check-manual supported-python

report: $(VENV)/.installed
	@$(BIN)/python -m pipeline +experiment=$(EXPERIMENT) $(ARGS)

install: $(VENV)/.installed

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(TEST_WORKERS) --dist loadfile --no-loadscope-reorder $(PYTEST_ARGS)

test-quick:
	$(MAKE) test PYTEST_ARGS="-m 'not slow and not pretrained' $(PYTEST_ARGS)"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/against_release.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/comparison.py
	$(BIN)/python benchmarks/depth.py
	$(BIN)/python benchmarks/thresholds.py
	$(BIN)/python benchmarks/methods.py
	$(BIN)/python benchmarks/forms.py
	$(BIN)/python benchmarks/large_files.py
	$(BIN)/python benchmarks/action_profilers.py
	$(BIN)/python benchmarks/timing_trust.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/sensitivity.py
	$(BIN)/python benchmarks/tuning.py
	$(BIN)/python benchmarks/page.py
	$(BIN)/python benchmarks/cache.py
	$(BIN)/python benchmarks/llm_command.py
	$(BIN)/python benchmarks/llm_command.py --large

bench-peers: $(VENV)/.installed-dev $(PEERS_VENV)/.installed
	$(BIN)/python benchmarks/int8.py --peers $(PEERS_VENV)/bin/python
	$(BIN)/python benchmarks/runtimes.py --peers $(PEERS_VENV)/bin/python
	$(BIN)/python benchmarks/comparison.py --peers
	$(BIN)/python benchmarks/sensitivity_peers.py $(PEERS_VENV)/bin/python
	$(BIN)/python benchmarks/tuning.py --peers $(PEERS_VENV)/bin/python resnet18 planted distilbert
	$(BIN)/python benchmarks/llm.py $(if $(LLAMA_CPP),--llama-cpp $(LLAMA_CPP))

$(PEERS_VENV)/.installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS_VENV)
	$(PEERS_VENV)/bin/python -m pip install -r $<
	touch $@

$(BIN)/python: | supported-python
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[timm,transformers,detection,speech,tensorboard,joblib,submitit,memray]"
	@# An older Linux has no wheel for this one, and its pages then have no graph.
	-$(BIN)/python -m pip install --only-binary fast-sugiyama -e ".[graph]"
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ $(VENV)/.installed

check-install:
	$(PYTHON) scripts/check_install.py $(PINS)

check-manual: $(VENV)/.installed-dev
	QUANTSCOPE_RUN_MANUAL=1 $(BIN)/python -m pytest tests/manual

# macOS comes with a python3 that is too old, and would leave a $(VENV) that nothing installs into.
supported-python:
	@test -x $(BIN)/python || $(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 14) or \
	sys.exit("$(PYTHON) is not Python 3.11 to 3.13. Name one that is: make PYTHON=python3.13")'
