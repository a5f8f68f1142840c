# docs/development.md explains each target.
PYTHON ?= python3
BIN := .venv/bin
WORKERS = 4
MARKS =
REPORT = tests
WITH_PROCESSES = cluster collaborator examples faults local manual/test_commands.py manual/test_contributing.py
WITH_PROCESSES += manual/test_study.py outside privacy reports scripts secure/test_pinned.py standing/test_serving.py
WITH_PROCESSES += study tracking workflows
PIP_INSTALL = $(BIN)/pip install --quiet --constraint images.lock
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)

.PHONY: demo test lint local-test cluster-test cluster-demo cluster-tools generate bench
.PHONY: quick slow-test lock bench-more bench-secure bench-simulation simulate kills fuzz
.NOTPARALLEL:

demo: .venv/.demo
	$(BIN)/fedkeel run examples/digits/federation.yaml --output runs/demo --fresh
	$(BIN)/fedkeel report runs/demo --output runs/demo/report.html

test: .venv/.dev
	tools/run-tests

quick: lint
	$(BIN)/pytest --quiet --numprocesses 3 --dist worksteal $(addprefix --ignore tests/,$(WITH_PROCESSES))

slow-test: .venv/.dev
	$(BIN)/pytest --slow -m slow --ignore tests/cluster
	tools/cluster run $(BIN)/pytest --cluster --slow -m slow tests/cluster

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

local-test: .venv/.dev
	$(BIN)/pytest --numprocesses 4 --dist worksteal --ignore tests/cluster --junit-xml build/local.xml

# Runs against whatever KUBECONFIG names, and installs the chart there.
cluster-test: .venv/.dev
	$(BIN)/pytest --cluster --numprocesses $(WORKERS) --dist worksteal -m '$(MARKS)' \
		--junit-xml build/cluster-$(REPORT).xml tests/cluster

cluster-demo: .venv/.dev
	tools/cluster available || tools/install-cluster-tools
	tools/cluster run $(BIN)/python -m tests.cluster.demo runs/cluster-demo

cluster-tools:
	tools/install-cluster-tools

generate: .venv/.dev build/protoc/.done
	$(BIN)/python -m fedkeel_operator.manifests.crd .
	cd runtime && ../build/protoc/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. \
		fedkeel/transport/federation.proto
	$(BIN)/python -m tests.surface

lock: .venv/.dev
	mkdir -p build
	$(BIN)/python tools/lock.py >build/images.lock
	mv build/images.lock images.lock

bench: .venv/.dev build/flower/.done
	$(BIN)/python benchmarks/compare.py --flower-python build/flower/bin/python

bench-more: .venv/.dev
	for name in breakdown growth long_link slow_links fine_tuning tables start_up resume_memory against_release; do $(BIN)/python benchmarks/$$name.py || exit; done

bench-secure: .venv/.dev build/flower/.done
	$(BIN)/python benchmarks/secure.py --flower-python build/flower/bin/python

bench-simulation: .venv/.dev build/simulators/.done
	$(BIN)/python benchmarks/simulation.py --peers-python build/simulators/bin/python

simulate: .venv/.dev
	$(BIN)/python -m tests.simulation --schedules 10000
	$(BIN)/python -m tests.simulation --schedules 10000 --secure

kills: .venv/.dev
	$(BIN)/python -m tests.faults.kills --kills 200
	$(BIN)/python -m tests.faults.kills --kills 200 --secure
	$(BIN)/python -m tests.faults.kills --kills 60 --script

fuzz: .venv/.dev
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.fuzz -max_total_time=600

.venv/.demo: pyproject.toml images.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -e $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP_INSTALL) torch==2.13.0 --editable '.[torch,examples,report]'
	touch $@

.venv/.dev: .venv/.demo
	$(PIP_INSTALL) --editable '.[operator,buckets,privacy,tables,trees,flower,lora,tensorboard,dev]'
	touch $@

# Generated code refuses a protobuf older than its generator's, so this is the oldest that we support.
build/protoc/.done:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet grpcio-tools==1.62.3
	touch $@

build/flower/.done:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet flwr==1.42.0
	touch $@

build/simulators/.done:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0 'flwr[simulation]==1.42.0' pfl==0.6.0
	touch $@
