# Everything is set up in .venv and build/. Only a C++ compiler, make and Python are needed.
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

# Few of the installed modules are ever imported, so bytecode is written on import, not by pip.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile
SOURCES := CMakeLists.txt pyproject.toml \
	$(shell find cmake include kernels python src -type f -not -name '*.pyc')
CXX_FILES = $(shell find include kernels python src tests -name '*.[ch]pp' -o -name '*.cuh')

.PHONY: demo test test-core test-python lint format clean

# GPU tensors come from torch, a large download that a machine without a GPU is spared.
demo: $(VENV)/.package
	@if nvidia-smi -L >/dev/null 2>&1; then $(PIP) -c requirements-dev.txt torch; fi
	truetile demo

# The tools download while the C++ tests build.
test:
	$(MAKE) --no-print-directory --jobs test-core $(VENV)/.tools
	$(MAKE) --no-print-directory test-python

test-core: $(VENV)/.builders
	cmake -S . -B build/core -G Ninja -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG='-Og -g1' \
		-DTRUETILE_TESTS=ON -DTRUETILE_SANITIZE=ON
	cmake --build build/core
	build/core/tests/core/core_tests --gtest_brief=1

# Without stealing, one worker is dealt most of the kernels to compile while the others idle.
test-python: $(VENV)/.package $(VENV)/.tools
	OMP_NUM_THREADS=1 pytest --quiet --numprocesses=auto --maxprocesses=8 --dist=worksteal

lint: $(VENV)/.package $(VENV)/.tools
	ruff format --check .
	ruff check .
	mypy
	clang-format --dry-run --Werror $(CXX_FILES)
	cmake -S . -B build/lint -G Ninja -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DTRUETILE_TESTS=ON \
		-DTRUETILE_PYTHON=ON -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python \
		-DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
	printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | xargs -P $$(nproc) -n 4 clang-tidy --quiet -p build/lint

format: $(VENV)/.tools
	ruff check --fix --quiet .
	ruff format .
	clang-format -i $(CXX_FILES)

clean:
	rm -rf build

$(VENV)/.builders:
	$(PYTHON) -m venv $(VENV)
	$(PIP) cmake ninja 'scikit-build-core>=0.11' 'nanobind>=2.9,<4'
	touch $@

$(VENV)/.package: $(VENV)/.builders $(SOURCES)
	$(PIP) --no-build-isolation --config-settings=build-dir=build/python .
	touch $@

$(VENV)/.tools: $(VENV)/.builders requirements-dev.txt
	$(PIP) -r requirements-dev.txt
	touch $@
