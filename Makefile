# gpu-check takes PYTHON if that is given, else .venv if there is one, else python3.
GPU_PYTHON := $(or $(PYTHON),$(wildcard .venv/bin/python),python3)
PYTHON ?= python3
PROMPT ?= Explain in three sentences why the sky is blue.
BIN := .venv/bin
KERNELS := $(wildcard kernels/CMakeLists.txt kernels/*/*.h kernels/*/*.cpp kernels/*/*.cu)
SOURCES := $(filter-out %.txt,$(KERNELS)) $(shell find tests -name '*.cpp' -o -name '*.h')
RELEASE := $(shell cat tests/release/commit)
UNIT_TESTS := tests/library tests/drafter tests/verifier tests/telemetry
# Files run in the order of their names: by count of tests, the slowest would start last.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Writes the stubs of proto/ under the folder $(1).
protoc = $(BIN)/python -m grpc_tools.protoc -Iproto \
	--plugin=protoc-gen-mypy=$(BIN)/protoc-gen-mypy \
	--plugin=protoc-gen-mypy_grpc=$(BIN)/protoc-gen-mypy_grpc \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) \
	proto/draftwire/v1/*.proto

.PHONY: run test test-system test-system-needs test-clients models soak baselines bench check check-install check-image gpu-check format stubs install

run: install
	$(BIN)/draftwire generate --color "$(PROMPT)"

test: install
	$(PYTEST) $(UNIT_TESTS)

# All the other tests but the clients' and the image's: those that start processes, or take long.
test-system: test-system-needs
	PATH="$$PATH:$(CURDIR)/.tools/bin" $(PYTEST) $(addprefix --ignore ,$(UNIT_TESTS) tests/clients tests/image)

test-system-needs: install .venv/references .venv/releases/$(RELEASE)

# Agent frameworks and lm-evaluation-harness, with real models. It downloads SmolLM3-3B.
test-clients: install .venv/clients/installed
	$(BIN)/pytest tests/clients $(OPTIONS)

models: install
	$(BIN)/python -m tests.model_types $(OPTIONS)

soak: install
	$(BIN)/python -m tests.faults.soak $(OPTIONS)

bench: install
	$(BIN)/python -m benchmarks.headline $(OPTIONS)

baselines: install
	$(BIN)/python -m tests.baselines.regenerate $(OPTIONS)

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint Dockerfile
	$(BIN)/buf lint proto
	$(BIN)/buf format --diff --exit-code proto
	$(BIN)/buf breaking proto --against tests/release/protos.binpb
	rm -rf build/stubs && mkdir -p build/stubs
	$(call protoc,build/stubs)
	diff -r -x __init__.py -x __pycache__ build/stubs/draftwire/v1 draftwire/v1

# Installs the Dockerfile's wheel, and by git URL, and runs each outside the checkout.
check-install: install
	PYTHON=$(PYTHON) bash .ci/check-install

# Builds both images with buildah, and runs them. TORCH_WHEEL may name a wheel of torch for a CPU.
check-image: install
	PATH="$$PATH:$(CURDIR)/.tools/bin" $(BIN)/pytest --capture no tests/image $(OPTIONS)

gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu $(OPTIONS)

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(SOURCES)
	$(BIN)/buf format --write proto

stubs: install
	$(call protoc,.)

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt $(KERNELS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv/references: tests/references/requirements.txt | .venv/installed
	rm -rf $@ $@.new
	$(BIN)/pip install --quiet --no-deps --target $@.new --requirement $<
	mv $@.new $@

.venv/clients/installed: tests/clients/requirements.txt | .venv/installed
	$(PYTHON) -m venv .venv/clients
	.venv/clients/bin/pip install --quiet --requirement $<
	touch $@

.venv/releases/%: | .venv/installed
	bash .ci/install-release $*
