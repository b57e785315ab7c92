PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto

.PHONY: setup demo lint test test-wide test-integration test-browser test-windows test-gpu generated

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@

$(VENV)/integration-installed: $(VENV)/installed
	$(BIN)/python -m pip install -q -e '.[integration]'
	touch $@

$(VENV)/browser-installed: $(VENV)/installed
	$(BIN)/python -m pip install -q -e '.[browser]'
	touch $@

tests/integration/node_modules: tests/integration/package.json
	npm install --prefix tests/integration --no-audit --no-fund --no-package-lock
	touch $@

$(VENV)/windows/installed: $(VENV)/installed tests/integration/node_modules tests/windows/wine.py
	$(BIN)/python tests/windows/wine.py install $(@D)
	touch $@

setup: $(VENV)/installed
	$(BIN)/attngen setup-cpu

demo: setup
	$(BIN)/attngen emit --target wgsl --causal -o build/demo
	$(BIN)/attngen verify --target wgsl --causal

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

test: setup
	$(PYTEST)

test-wide: setup
	$(PYTEST) -m wide

test-integration: setup $(VENV)/integration-installed tests/integration/node_modules
	$(PYTEST) tests/integration/test_*.py

# Needs chromium on PATH, or a browser named in ATTNGEN_TEST_BROWSER.
test-browser: $(VENV)/browser-installed $(VENV)/integration-installed
	$(PYTEST) tests/browser/test_*.py

# Needs Debian's wine, wine64, xvfb, xauth and binutils.
test-windows: $(VENV)/windows/installed
	OMP_NUM_THREADS=1 $(BIN)/python tests/windows/wine.py run $(<D) \
		-m pytest -q -n auto tests/windows/test_*.py

# All of conformance, with a missing CUDA device a failure. CUDA=12 suits older drivers.
CUDA ?= 13
test-gpu: $(VENV)/installed tests/integration/node_modules
	$(BIN)/python -m pip install -q -e '.[cuda$(CUDA)]'
	ATTNGEN_TEST_CUDA=1 NODE_PATH=$(CURDIR)/tests/integration/node_modules \
		$(PYTEST) -m '' tests/conformance

generated: $(VENV)/installed
	$(BIN)/python -m tests.support.gallery
	$(BIN)/python -m tests.support.support_page
	$(BIN)/python -m tests.support.vectors
