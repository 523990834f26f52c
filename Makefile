# Everything is set up in .venv and build/. Only a C++ compiler, make and Python are needed.
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

# Few of the installed modules are ever imported, so bytecode is written on import, not by pip.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(VENV)/bin/python -m pip --quiet --disable-pip-version-check
INSTALL := $(PIP) install --no-compile
# The engines share gigabytes of CUDA libraries, which uv links to instead of copying.
UV_INSTALL := $(VENV)/bin/uv pip install --quiet --cache-dir build/engines/cache --python
# Without stealing, one worker is dealt most of the slow tests while the others idle.
PYTEST := pytest --quiet --numprocesses=auto --dist=worksteal
SOURCES := CMakeLists.txt pyproject.toml \
	$(shell find cmake include kernels python src -type f -not -name '*.pyc')
CXX_FILES = $(shell find examples include kernels python src tests -name '*.[ch]pp' -o -name '*.cuh')

# With ccache, the test of installing from a git URL reuses the objects of the wheel.
ifneq ($(shell command -v ccache),)
CCACHE := CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_DEPEND=1 CCACHE_INODECACHE=1 \
	CCACHE_DIR='$(CURDIR)/build/ccache' CCACHE_BASEDIR='$(CURDIR)' CCACHE_MAXSIZE=500M
endif

# Without a Python 3.10, the other floors are tried on the usual Python.
OLDEST_PYTHON ?= $(if $(shell python3.10 -V 2>/dev/null),python3.10,$(PYTHON))
VERSIONS := build/versions
OLDEST_NVRTC := $(VERSIONS)/nvrtc-12.3.52
CUTLASS := $(VERSIONS)/cutlass-4.2.0.0
USES_CUTLASS := tests/tcgen05/cutlass_descriptors.cpp
TORCH_TESTS := autograd dtensor flop_counter function_transforms scalars torch_compile torch_ops \
	unusual_tensors writes
ENGINES := vllm sglang
vllm_RELEASE := vllm==0.36.0
sglang_RELEASE := sglang==1.0.1
VERSION_TESTS := --quiet -p no:cacheprovider tests/versions/test_nvrtc.py \
	$(TORCH_TESTS:%=tests/torch/test_%.py) tests/compat/test_flash_attn_interfaces.py \
	tests/nn $(addprefix tests/integrations/test_transformers_,documents.py masks.py) \
	$(addprefix tests/integrations/test_transformers.py::test_,generate training)

.PHONY: demo wheel test check test-core test-python test-sweep test-kernels test-packaging \
	test-emulator test-engines $(ENGINES:%=test-%) test-versions test-oldest test-newest lint format clean

# GPU tensors come from torch, a large download that a machine without a GPU is spared.
demo: $(VENV)/.package
	@if nvidia-smi -L >/dev/null 2>&1; then $(INSTALL) -c requirements-dev.txt torch; fi
	truetile demo

wheel: build/wheel/.built

# The tools install while the C++ builds, which gives way because pip can use only one core.
test:
	$(MAKE) --no-print-directory --jobs test-core wheel $(VENV)/.tools
	$(MAKE) --no-print-directory test-python

check: test
	$(MAKE) --no-print-directory --jobs test-sweep test-packaging
	$(MAKE) --no-print-directory --jobs=2 lint test-engines test-versions test-emulator

test-core: $(VENV)/.builders
	cmake -S . -B build/core -G Ninja -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG='-Og -g1' \
		-DTRUETILE_TESTS=ON -DTRUETILE_SANITIZE=ON
	nice cmake --build build/core
	build/core/tests/core_tests --gtest_brief=1

test-python: $(VENV)/.package $(VENV)/.tools
	OMP_NUM_THREADS=1 $(PYTEST) --maxprocesses=8 -m 'not sweep'

# A sample of the kernels, or all. Those that have not changed since the last run are not compiled.
test-sweep test-kernels: $(VENV)/.package $(VENV)/.tools
	TRUETILE_CACHE_DIR='$(CURDIR)/build/sweep' $(PYTEST) -m sweep tests/runtime \
		$(if $(filter test-kernels,$@),--all-kernels)

test-packaging: $(VENV)/.package $(VENV)/.tools
	$(CCACHE) pytest --quiet -p no:cacheprovider tests/packaging

test-emulator: $(VENV)/.package $(VENV)/.tools $(VERSIONS)/triton-3.9.0 $(CUTLASS)
	OMP_NUM_THREADS=1 $(PYTEST) -p no:cacheprovider tests/tcgen05

test-engines: $(ENGINES:%=test-%)

$(ENGINES:%=test-%): test-%: build/engines/%/.tools build/wheel/.built
	$(UV_INSTALL) $(<D) --no-deps --reinstall build/wheel/*.whl
	OMP_NUM_THREADS=1 $(<D)/bin/pytest --quiet -p no:cacheprovider --confcutdir=tests/engines \
		tests/engines/test_$*.py

test-versions: test-oldest test-newest

test-oldest: $(VERSIONS)/oldest/.tools $(OLDEST_NVRTC) $(VERSIONS)/nvrtc-12.2.140
	PATH="$(abspath $(<D))/bin:$$PATH" $(CCACHE) $(<D)/bin/pip install --quiet --force-reinstall \
		--no-deps --no-build-isolation --config-settings=build-dir=$(<D)/build .
	OMP_NUM_THREADS=1 TRUETILE_NVRTC=$(abspath $(OLDEST_NVRTC))/nvidia/cuda_nvrtc/lib/libnvrtc.so.12 \
		$(<D)/bin/pytest $(VERSION_TESTS) tests/versions/test_floors.py

test-newest: $(VERSIONS)/newest/.tools build/wheel/.built
	$(<D)/bin/pip --quiet --quiet uninstall --yes truetile
	$(<D)/bin/pip install --quiet --no-compile build/wheel/*.whl
	OMP_NUM_THREADS=1 $(<D)/bin/pytest $(VERSION_TESTS)

lint: $(VENV)/.package $(VENV)/.tools $(CUTLASS)
	ruff format --check .
	ruff check .
	mypy
	clang-format --dry-run --Werror $(CXX_FILES)
	cmake -S . -B build/lint -G Ninja -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DTRUETILE_TESTS=ON \
		-DTRUETILE_EXAMPLES=ON -DTRUETILE_PYTHON=ON -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python \
		-DCMAKE_UNITY_BUILD=OFF
	printf '%s\n' $(filter-out $(USES_CUTLASS),$(filter %.cpp,$(CXX_FILES))) | \
		nice -n 19 xargs -P $$(nproc) -n 4 clang-tidy --quiet -p build/lint
	clang-tidy --quiet $(USES_CUTLASS) -- -std=c++20 -Ikernels $(addprefix -isystem $(CUTLASS)/, \
		cutlass_library/source/include nvidia/cu13/include nvidia/cu13/include/cccl)

format: $(VENV)/.tools
	ruff check --fix --quiet .
	ruff format .
	clang-format -i $(CXX_FILES)

clean:
	rm -rf build

$(VENV)/.builders:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) cmake ninja uv 'scikit-build-core>=0.11' 'nanobind>=2.9,<4'
	touch $@

build/wheel/.built: $(VENV)/.builders $(SOURCES)
	rm -rf build/wheel
	$(CCACHE) nice $(PIP) wheel --no-deps --no-build-isolation --wheel-dir build/wheel \
		--config-settings=build-dir=build/python .
	touch $@

# pip would keep an installed build of the same version.
$(VENV)/.package: build/wheel/.built
	$(PIP) --quiet uninstall --yes truetile
	$(INSTALL) build/wheel/*.whl
	touch $@

$(VENV)/.tools: $(VENV)/.builders requirements-dev.txt
	$(INSTALL) -r requirements-dev.txt
	touch $@

$(VERSIONS)/%/.tools: tests/versions/%.txt
	$(if $(filter oldest,$*),$(OLDEST_PYTHON),$(PYTHON)) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile -r $<
	touch $@

build/engines/%/.tools: tests/engines/%.txt | $(VENV)/.builders
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(UV_INSTALL) $(@D) -r $<
	$(UV_INSTALL) $(@D) --no-deps $($*_RELEASE)
	touch $@

# Each has a folder of its own, since torch pins another release.
$(VERSIONS)/nvrtc-%: | $(VENV)/.builders
	$(INSTALL) --target $@ nvidia-cuda-nvrtc-cu12==$*

$(VERSIONS)/triton-%: | $(VENV)/.builders
	$(INSTALL) --no-deps --target $@ triton==$*

# Headers alone, with those of CUDA that they include.
$(CUTLASS): | $(VENV)/.builders
	$(INSTALL) --no-deps --target $@ nvidia-cutlass==4.2.0.0 nvidia-cuda-cccl==13.0.85 \
		nvidia-cuda-crt==13.0.88 nvidia-cuda-runtime==13.0.96
