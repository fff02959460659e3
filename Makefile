# Every target sets up what it needs in .venv, with the versions in constraints.txt.
PYTHON ?= python3
PYTHON310 ?= python3.10
BIN := .venv/bin
# Some of those versions need Python 3.11, so on 3.10 pip chooses.
PINS = $(shell $(BIN)/python -c 'import sys; sys.version_info >= (3, 11) and print("--constraint constraints.txt")')
INSTALL = $(BIN)/python -m pip install --quiet $(PINS)
PACKAGING := constraints.txt settings.ini setup.py pyproject.toml

.PHONY: demo test test-long test-slow test-frameworks lab export lint check-export tutorials outputs screenshot bench

demo: .venv/.runtime
	$(BIN)/ampinspect demo

# Each test is in one of three tiers. CI runs `test` and `test-long`. `test-slow` runs all that `test` leaves out.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2
BY_FILE := --dist loadfile --no-loadscope-reorder
LONG := (long or browser or tutorial or packaging or download)

test: .venv/.dev
	$(PYTEST) $(BY_FILE) -m "not slow and not $(LONG)"
	$(PYTEST) -m "not slow and not $(LONG)" tests/gpu
	OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES= $(BIN)/nbdev-test --n-workers 2 --skip-folder-re '^([_.]|tutorials)'

test-long: .venv/.dev .venv/.colab
	$(PYTEST) $(BY_FILE) -m "not slow and $(LONG)"
	$(PYTEST) -m "not slow and $(LONG)" tests/gpu

test-slow: test-long
	$(PYTEST) -m slow
	$(PYTEST) -m slow tests/gpu

# Real fairseq, OpenNMT-py and others, in two environments of their own.
test-frameworks:
	PYTHON=$(PYTHON) PYTHON310=$(PYTHON310) scripts/test_frameworks.sh

lab: .venv/.dev
	$(BIN)/jupyter lab --notebook-dir nbs --LabApp.default_url=/lab/tree/tutorials/1_five_minutes.ipynb

export: .venv/.dev
	scripts/export.sh

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-export: export
	@git diff --exit-code --stat -- ampinspect nbs && test -z "$$(git ls-files --others --exclude-standard ampinspect)" \
		|| { echo "The library does not match the notebooks. Run 'make export' and commit the result."; exit 1; }

tutorials: .venv/.dev
	PYTHONPATH=tests/support $(BIN)/python scripts/run_tutorials.py
	scripts/export.sh

outputs: .venv/.dev
	PYTHONPATH=tests/support $(BIN)/python scripts/run_tutorials.py nbs/index.ipynb $$(find nbs -name '[0-9][0-9]_*.ipynb' ! -path '*/.*')
	scripts/export.sh

screenshot: .venv/.dev
	PYTHONPATH=tests/support $(BIN)/python scripts/screenshots.py

# Choose some with `make bench PARTS="steps search"`.
PARTS ?= steps patch launcher waits memory growth search audit dashboard logs
bench: .venv/.dev
	$(INSTALL) torchlens
	for part in $(PARTS); do PYTHONPATH=tests/support $(BIN)/python benchmarks/$$part.py || exit; done

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Python 3.10 or newer is needed: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv .venv

.venv/.runtime: $(PACKAGING) | $(BIN)/python
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.runtime
	$(INSTALL) --editable '.[dev]'
	touch $@

# Colab's old notebook stack, laid over the main one for one of the browser tests.
.venv/.colab: tests/colab-stack.txt | .venv/.dev
	rm -rf .venv/colab
	$(BIN)/python -m pip install --quiet --no-deps --target .venv/colab --requirement tests/colab-stack.txt
	touch $@
