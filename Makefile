PYTHON ?= python3
BIN := .venv/bin
# Most installed files are never imported, so pip compiles none. Python then has to keep what it compiles itself.
unexport PYTHONDONTWRITEBYTECODE
# A strict editable install is what lets mypy see flows/ and tasks/. It links each file, so a new one needs another.
MODULES := $(shell find src flows tasks -name '*.py' | sort | cksum | cut -d' ' -f1)
INSTALLED := .venv/installed-$(MODULES)
WEED := .venv/seaweedfs/bin/weed
AZURITE := .venv/azurite/bin/azurite-blob
POSTGRES := .venv/postgresql/bin/postgres
# Tests compare with these. They lie outside the environment, where transformers would start to use them.
ORACLES := torchvision==0.29.1
FLOORS ?= .venv-floors
# One more process than a small machine has cores, since many tests wait for a server. A file's tests stay together.
PARALLEL := --numprocesses 3 --dist loadfile --no-loadscope-reorder

.PHONY: setup demo fleet test test-fast test-clouds test-floors test-postgresql test-slurm lint seaweedfs azurite constraints

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]' --config-settings editable_mode=strict
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target .venv/oracles $(ORACLES)
	rm -f .venv/installed-*
	touch $@

demo: setup
	$(BIN)/latentmill demo

fleet: setup seaweedfs
	$(BIN)/python deployments/local_fleet.py

test: setup
	$(BIN)/pytest $(PARALLEL)

test-fast: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

# Every test of a store, on the emulators of Google Cloud Storage and Azure. `make test` runs only a few of them there.
test-clouds: setup azurite
	$(BIN)/pytest --numprocesses 2 --all-clouds -k 'gcs or azure'

# The same tests, on the oldest releases that latentmill allows.
test-floors: setup seaweedfs azurite
	test -x $(FLOORS)/bin/pip || $(PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/pip install --quiet --no-compile --constraint constraints-floors.txt --editable '.[dev]'
	PATH="$(CURDIR)/$(dir $(WEED)):$(CURDIR)/$(dir $(AZURITE)):$$PATH" $(FLOORS)/bin/pytest $(PARALLEL)

# The fleet's tests, with Prefect's server on PostgreSQL.
test-postgresql: setup seaweedfs $(POSTGRES)
	$(BIN)/python deployments/postgresql.py $(dir $(POSTGRES)) $(BIN)/pytest tests/flows/test_fleet.py

$(POSTGRES):
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/postgresql --channel conda-forge postgresql=18

# workers.sbatch under a real Slurm. It needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
# Slurm listens on every address, so it gets a network with only loopback, and no process outlives the namespace.
# Slurm resolves no address, not even 127.0.0.1, unless the machine has a second one.
test-slurm: setup
	unshare --net --pid --kill-child --mount-proc bash -c 'ip link set lo up && ip address add 127.0.0.2/8 dev lo \
		&& PATH="$(abspath $(BIN)):$$PATH" pytest tests/flows/under_slurm.py; exit $$?'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The real S3 server of the tests.
seaweedfs: $(WEED)

$(WEED):
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/seaweedfs --channel conda-forge seaweedfs=4.18

# Microsoft's emulator of Azure Blob Storage, with a Node.js of its own.
azurite: $(AZURITE)

$(AZURITE):
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/azurite --channel conda-forge nodejs=22
	PATH="$(CURDIR)/$(@D):$$PATH" npm install --global --prefix $(CURDIR)/.venv/azurite --ignore-scripts --no-audit \
		--no-fund --no-update-notifier --loglevel error azurite@3.37.0

# Pins what is installed now. torch's build label and its CUDA libraries depend on the machine, so they are left out.
constraints:
	$(BIN)/pip freeze --exclude-editable | grep -viE '^(nvidia|triton|cuda|ray=|daft=)' | sed 's/+cpu$$//' > constraints.txt
