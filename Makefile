PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-extended test-engines test-ecosystem lint soak bench bench-scale bench-tokenise bench-memory bench-checkpoint

demo: .venv/installed
	$(BIN)/python examples/tiny_gpt.py

# Many tests start Python afresh, which must not compile the sources each time.
test: .venv/installed
	$(BIN)/python -m compileall -q src tests
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m 'not extended'

test-extended: .venv/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m extended

# The XLA environment has the oldest Python and torch that are supported, so it runs the core's quick tests too.
QUICK := $(addprefix tests/test_,$(addsuffix .py,arguments loop data metrics manual reduction batchnorm sharding resume))

engine_tests = $(patsubst %,tests/engines/test_%.py,$(1))

test-engines: .venv/installed
	engines/system.sh
	echo deepspeed-horovod xla peers clusters | xargs -n 1 -P 4 engines/environment.sh
	engines/test.sh clusters -n 2 --dist loadfile $(call engine_tests,ray hosts slurm notebook mpi)
	engines/test.sh peers -n 2 --dist worksteal $(call engine_tests,lightning_parity services browser)
	engines/test.sh deepspeed-horovod -n 2 --dist worksteal $(call engine_tests,deepspeed deepspeed_finetune horovod)
	engines/test.sh xla -n 2 --dist worksteal $(call engine_tests,xla s3) $(QUICK)

test-ecosystem: .venv/installed
	engines/test.sh ecosystem -n 2 --dist worksteal tests/ecosystem

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/installed
	$(BIN)/python tests/soak.py

bench: .venv/installed
	$(BIN)/python -m compileall -q src
	$(BIN)/python benchmarks/speed/run.py $(PARTS)

bench-checkpoint: .venv/installed
	$(BIN)/python benchmarks/checkpoint.py

bench-scale: .venv/installed
	$(BIN)/python benchmarks/scale.py

bench-tokenise: .venv/installed
	$(BIN)/python benchmarks/tokenise.py

bench-memory: .venv/installed
	$(BIN)/python benchmarks/memory.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,report,transformers]'
	touch $@
