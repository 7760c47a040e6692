PYTHON ?= python3
# The tested release. For another build, such as your CUDA's, install it in .venv first or set TORCH.
TORCH ?= torch==2.13.0
BIN = .venv/bin

.PHONY: demo test lint wheel-check faults bench bench-gpu

demo: .venv/ready
	$(BIN)/streambank demo

test: .venv/dev-ready
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy streambank

wheel-check: .venv/ready
	bash .ci/check-wheel

faults: .venv/dev-ready
	$(BIN)/python tests/support/faults.py --count 108

bench: .venv/ready .venv-peers/ready
	$(BIN)/python -m benchmarks --peers .venv-peers/bin/python $(if $(DATA),--data $(DATA)) $(ONLY)

bench-gpu: .venv/ready
	$(BIN)/python -m benchmarks.gpu

.venv/ready: pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON=")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -c 'import torch' 2>/dev/null || $(BIN)/pip install -q '$(TORCH)'
	$(BIN)/pip install -q -e .
	touch $@

.venv/dev-ready: .venv/ready
	$(BIN)/pip install -q --upgrade pip  # an old one takes many minutes to reconcile moto and s3fs
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

.venv-peers/ready:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -q '$(TORCH)' nnsight transformer_lens interp-engine himalaya scikit-learn
	touch $@
