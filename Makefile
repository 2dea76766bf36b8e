PYTHON ?= python3
VENV ?= .venv
# More requirements for pip, such as "jax==0.10.2" or "jax[cuda13]".
WITH ?=
# Settings for the build of the core, such as cmake.define.JAXREG_VARIANTS=avx2.
BUILD ?=
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install -q --no-compile
CORE := $(wildcard jaxreg/_native/src/*.[ch]pp jaxreg/_native/src/*/*.hpp)

# Only the demo and the GPU's benchmark go on without the core.
# Elsewhere that would hide a compile error.
export JAXREG_REQUIRE_CORE ?= 1

# The tests start many processes, each of which would compile JAX's source again.
unexport PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX ?= $(CURDIR)/build/bytecode

.PHONY: demo test sanitize sanitized-tests lint cross docs benchmark gpu gpu-check

demo: JAXREG_REQUIRE_CORE = 0
demo: $(VENV)/with-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/with-test
	$(BIN)/python -m pytest -q -n auto --dist loadfile $(ARGS)

# The core's tests under ASan and UBSan, with the processor's widest vectors. It needs Linux and GCC.
has = $(shell grep -m 1 -ow $(1) /proc/cpuinfo)
VARIANT ?= $(if $(call has,avx512vl),avx512,$(if $(call has,avx2),avx2,baseline))
sanitize:
	$(MAKE) sanitized-tests VENV=$(VENV)-sanitize BUILD="cmake.build-type=RelWithDebInfo \
		cmake.define.JAXREG_SANITIZE=ON cmake.define.JAXREG_VARIANTS=$(VARIANT)"

# ASan must be loaded before Python, and find the C++ library then, or exceptions abort.
sanitized-tests: $(VENV)/with-test
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 JAXREG_CORE=$(VARIANT) \
	$(BIN)/python -m pytest -q --capture=sys $(or $(ARGS),tests/test_native.py tests/test_loops.py tests/test_wide.py \
		tests/test_kinds_of_data.py tests/test_routes.py tests/test_ordinal.py tests/test_operators.py tests/test_support_vector_regression.py)

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CORE)
	$(BIN)/clang-tidy --quiet $(filter %.cpp,$(CORE)) -- -std=c++20 -DJAXREG_MODULE=_baseline \
		-isystem "$$($(BIN)/python -m nanobind --include_dir)" \
		-isystem "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')"

# Compiles the core for the platforms that CI cannot run.
cross: $(VENV)/ready
	$(INSTALL) "ziglang==0.17.*"
	$(BIN)/python .ci/cross_compile.py

docs: $(VENV)/with-docs
	$(BIN)/python -m sphinx -q -W --keep-going docs build/site

benchmark: $(VENV)/with-benchmark
	$(BIN)/python -m benchmarks $(ARGS)

gpu: JAXREG_REQUIRE_CORE = 0
gpu: $(VENV)/with-cuda,sklearn
	$(BIN)/python -m benchmarks.accelerator $(ARGS)

# Compiles for an H100 without one. The plugin takes 4 GB, and must have the version of jax.
gpu-check: $(VENV)-cuda/with-plugin
	$(VENV)-cuda/bin/python -m benchmarks.gpu_check $(ARGS)

$(VENV)-cuda/with-plugin: pyproject.toml
	$(PYTHON) -m venv $(VENV)-cuda
	JAXREG_REQUIRE_CORE=0 $(VENV)-cuda/bin/python -m pip install -q \
		--config-settings=wheel.cmake=false -e ".[cuda]" "jax==0.12.1"
	touch $@

# The build's tools and files stay in the environment, so that only what changed compiles again.
$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --upgrade cmake nanobind ninja scikit-build-core
	touch $@

# The checkout, editable, with some extras.
$(VENV)/with-%: $(VENV)/ready CMakeLists.txt jaxreg/_native/src $(CORE)
	$(INSTALL) --no-build-isolation $(addprefix --config-settings=,build-dir=$(VENV)/core $(BUILD)) \
		-e ".[$*]" $(WITH)
	touch $@
