PYTHON ?= python3
SEED ?= 0
BIN := .venv/bin
CUDA_BIN := .venv-cuda/bin
STANDIN := $(CUDA_BIN)/python -m tests.cuda.standin
RESTARTS := runs/restarts/arms

.PHONY: demo real countdown game24 restarts ablations gpu test test-cuda lint

demo: .venv/.run
	$(BIN)/python -m experiments.pipeline --config recipes/toy.toml --out runs/demo $(ARGS)

real: .venv/.run
	$(BIN)/python -m experiments.pipeline --config recipes/real.toml --out runs/real $(ARGS)

countdown: .venv/.run
	$(BIN)/pip install -q reasoning-gym==0.1.25
	$(BIN)/python -m examples.countdown --out runs/countdown-task
	$(BIN)/python -m experiments.pipeline --config recipes/countdown.toml --seed $(SEED) --out runs/countdown $(ARGS)

game24: .venv/.run
	$(BIN)/python -m examples.game24 --out runs/game24-task
	$(BIN)/python -m experiments.pipeline --config recipes/game24.toml --out runs/game24 --base runs/game24-task/model \
	    --train runs/game24-task/train.jsonl --test runs/game24-task/game24.jsonl $(ARGS)

restarts: .venv/.run
	$(BIN)/python -m experiments.ablations --config recipes/restarts.toml --arms recipes/ablations/restarts.toml \
	    --out runs/restarts --only full no_rae --seeds 1 --jobs 2 $(ARGS)
	$(BIN)/python -m experiments.report --run $(RESTARTS)/no_rae/seed-1/ppo $(RESTARTS)/full/seed-1/ppo \
	    --out runs/restarts/report.html

ablations: .venv/.run
	$(BIN)/python -m experiments.ablations --config recipes/hard.toml --out runs/ablations --jobs 2 $(ARGS)

gpu:  # with the Python and torch that are already installed
	$(PYTHON) -m benchmarks.gpu --out runs/gpu $(ARGS)

test: lint
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup
	if nvidia-smi -L >/dev/null 2>&1; then $(BIN)/python -m pytest -q -m cuda; fi

# The CUDA tests with no GPU, on the stand-in of tests/cuda/standin/. It cannot run torch.compile.
test-cuda: .venv-cuda/.dev
	$(STANDIN) --card h100 --gpus 2 -- -m pytest -q -m cuda -k "not compiled"
	$(STANDIN) --card t4 -- -m pytest -q -m "cuda and not bf16 and not two_gpus" -k "not compiled"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.run: requirements.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "nanosatori needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt
	touch $@

.venv/.dev: .venv/.run pyproject.toml
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

# torch for CUDA is a download of 3 GB. uv fetches it several times faster than pip.
.venv-cuda/.dev: requirements.txt pyproject.toml
	@test "$$(uname)" = Linux || { echo "make test-cuda needs Linux"; exit 2; }
	@command -v gcc >/dev/null || { echo "make test-cuda needs gcc and the C library's headers"; exit 2; }
	$(PYTHON) -m venv .venv-cuda
	$(CUDA_BIN)/pip install -q uv
	$(CUDA_BIN)/uv pip install -q --python $(CUDA_BIN)/python -r requirements.txt -r pyproject.toml --extra dev
	touch $@
