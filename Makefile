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
FLOORS ?= .venv-floors
NOT_CORE := flows report text test_manual.py test_recipes.py training/test_mixing_and_resuming.py \
	exports/test_webdataset_and_lingbot.py $(addprefix encoders/test_,hub_models.py onnx.py vaes.py)
# These need a newer transformers or diffusers, h5py (swm_hdf5), or an extra. In the last, PyAV 15's AV1 encoder also
# rewrites a neighbouring episode.
NEED_NEWER := (match_the_oracle and (transformers or diffusers)) or (test_weights_load_strictly and encoder.layers) \
	or ((depend_on_no_batch or within_the_tolerance) and diffusers) \
	or (test_recipe_facts and (vae or qwen or gains_its_scaling)) or (test_whole_jobs and (vae or know_every_key)) \
	or (test_video_backbones and not windows_start) \
	or (test_arguments and (naive_loader or text_is_padded or saved_statistics or a_transform_gets)) \
	or text_embeddings_are_compacted or text_counts_once or (sample and (swm_hdf5 or umi or mcap)) \
	or (test_a_change_in_a_packed_file and AV1)

.PHONY: setup demo fleet test test-fast test-clouds test-floors test-postgresql test-slurm lint seaweedfs azurite constraints

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]' --config-settings editable_mode=strict
	rm -f .venv/installed-*
	touch $@

demo: setup
	$(BIN)/latentmill demo

fleet: setup seaweedfs
	$(BIN)/python deployments/local_fleet.py

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-fast: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

# Every test of a store, on the emulators of Google Cloud Storage and Azure. `make test` runs only a few of them there.
test-clouds: setup azurite
	$(BIN)/pytest --numprocesses 2 --all-clouds -k 'gcs or azure'

# The core tests, on the oldest releases that latentmill allows. It leaves out Prefect's flows and the extras.
test-floors:
	test -x $(FLOORS)/bin/pip || $(PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/pip install --quiet --no-compile --constraint constraints-floors.txt --editable '.[gcs,azure]' \
		diffusers gcp-storage-emulator hypothesis 'moto[server]' psutil pytest pytest-timeout pytest-xdist transformers
	PATH="$(CURDIR)/$(dir $(WEED)):$(CURDIR)/$(dir $(AZURITE)):$$PATH" $(FLOORS)/bin/pytest --numprocesses 2 --dist loadfile \
		$(addprefix --ignore tests/,$(NOT_CORE)) -k 'not ($(NEED_NEWER))'

# The fleet's tests, with Prefect's server on PostgreSQL.
test-postgresql: setup seaweedfs $(POSTGRES)
	$(BIN)/python deployments/postgresql.py $(dir $(POSTGRES)) $(BIN)/pytest tests/flows/test_fleet.py

$(POSTGRES): | $(INSTALLED)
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

$(WEED): | $(INSTALLED)
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/seaweedfs --channel conda-forge seaweedfs=4.18

# Microsoft's emulator of Azure Blob Storage, with a Node.js of its own.
azurite: $(AZURITE)

$(AZURITE): | $(INSTALLED)
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/azurite --channel conda-forge nodejs=22
	PATH="$(CURDIR)/$(@D):$$PATH" npm install --global --prefix $(CURDIR)/.venv/azurite --ignore-scripts --no-audit \
		--no-fund --no-update-notifier --loglevel error azurite@3.37.0

# Pins what is installed now. torch's build label and its CUDA libraries depend on the machine, so they are left out.
constraints:
	$(BIN)/pip freeze --exclude-editable | grep -viE '^(nvidia|triton|cuda|ray=|daft=)' | sed 's/+cpu$$//' > constraints.txt
