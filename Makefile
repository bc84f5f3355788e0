# Each goal makes the environment that it needs; only Python 3.11+ and a C compiler must be there.
PYTHON ?= python3
VENV ?= .venv
TORCH_VENV := $(VENV)-torch
BIN := $(VENV)/bin
PIP := -m pip install --quiet --no-compile --editable
CORE := $(wildcard src/tensorkiln/runtime/core/*.[ch] src/tensorkiln/runtime/core/*/*.[ch])
ELSEWHERE := --ignore tests/extras --ignore tests/plugin --ignore tests/pytorch
ON_THE_PLUGIN := JAX_PLATFORMS=tensorkiln $(BIN)/python -m pytest -q -n 2 tests/plugin tests/hosted

.PHONY: environment demo sentence-example language-example test test-extras test-torch test-frontend test-install lint bench gpu-check-bundle clean

demo: $(VENV)/has-jax
	$(BIN)/python examples/demo.py

# Downloads all-MiniLM-L6-v2 and its ONNX twin (180 MB), compiles the first and checks it against the second.
sentence-example: $(VENV)/has-examples
	mkdir -p build
	$(BIN)/python examples/sentence_embedding/build.py build/minilm.kiln
	$(BIN)/python examples/sentence_embedding/check.py build/minilm.kiln

# Downloads SmolLM2-135M-Instruct (270 MB), compiles it from PyTorch, and gets one answer from Python and from C.
language-example: CHAT = $(TORCH_VENV)/bin/python examples/language_model/generate.py build/chat.kiln "What is a kiln?"
language-example: $(TORCH_VENV)/has-pytorch
	mkdir -p build
	$(TORCH_VENV)/bin/python examples/language_model/build.py build/chat.kiln --quantize int8
	$(TORCH_VENV)/bin/tensorkiln export --runtime -o build/libtensorkiln.so
	$(CC) examples/language_model/generate.c -Ibuild -Lbuild -ltensorkiln -Wl,-rpath,'$$ORIGIN' -o build/generate
	$(CHAT) --tokens 40 > build/answer.txt
	build/generate build/chat.kiln build/chat.vocabulary 40 $$($(CHAT) --numbers) | diff build/answer.txt -
	cat build/answer.txt

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n 2 $(ELSEWHERE) -m "not slow"
	$(ON_THE_PLUGIN)

# The slow tests, and those that need the Debian packages that .ci/run installs.
test-extras: $(VENV)/has-test-extras $(VENV)/pjrt
	$(BIN)/python -m pytest -q -n 2 $(ELSEWHERE) -m slow
	$(BIN)/python -m pytest -q -n 2 tests/extras

test-torch: $(TORCH_VENV)/has-pytorch
	$(TORCH_VENV)/bin/python -m pytest -q -n 2 tests/pytorch

# What depends on jaxlib's version. For another Python: make test-frontend PYTHON=python3.13 VENV=.venv-3.13
test-frontend: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n 2 tests/frontend tests/models tests/test_jit.py tests/hosted
	$(BIN)/python -m pytest -q tests/extras/test_foreign_calls.py -k "not pjrt_is"
	$(ON_THE_PLUGIN)

test-install: $(VENV)/has-test-extras $(VENV)/has-lint
	$(BIN)/python scripts/check_install.py

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The newest jaxlib, which is one of the peers, needs a newer Python than the oldest that we support.
bench: $(VENV)/has-bench
	if python=$$(scripts/newer_python.sh); then $(MAKE) .venv-3.13/has-jax PYTHON="$$python" VENV=.venv-3.13; fi
	$(BIN)/python -m benchmarks

gpu-check-bundle: $(VENV)/has-jax $(VENV)/has-cuda
	$(BIN)/python scripts/gpu_check_bundle.py

# All that the checks need in one install, which is quicker than one for each goal.
environment: | $(BIN)/python
	$(BIN)/python $(PIP) ".[lint,test-extras,examples]"
	touch $(addprefix $(VENV)/has-,jax cuda lint test test-extras examples)

clean:
	rm -rf $(VENV) $(VENV)-* build src/*.egg-info src/tensorkiln/runtime/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The stamp has-NAME stands for the package installed in place with the extra NAME.
$(VENV)/has-%: pyproject.toml setup.py $(CORE) | $(BIN)/python
	$(BIN)/python $(PIP) ".[$*]"
	touch $@

# Only TensorFlow's wheel (280 MB) has the headers of PJRT, with which a test compares our declarations.
$(VENV)/pjrt: | $(BIN)/python
	$(BIN)/python -m pip download --quiet --no-deps --only-binary :all: --platform manylinux_2_27_x86_64 \
		--python-version 3.11 --dest $@.part tensorflow-cpu==2.22.0
	$(BIN)/python -c "import glob, zipfile; z = zipfile.ZipFile(*glob.glob('$@.part/*.whl')); \
		z.extractall('$@', [x for x in z.namelist() if '/xla/pjrt/c/' in x])"
	rm -r $@.part

# PyTorch is large, so it has an environment of its own.
$(TORCH_VENV)/has-pytorch: pyproject.toml setup.py $(CORE)
	$(PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_VENV)/bin/python $(PIP) ".[test-torch]"
	touch $@
