PYTHON ?= python3
BIN := .venv/bin

.PHONY: environments system demo docs test test-extended test-exhaustive test-gpu test-engines test-ecosystem gpu-report lint soak bench bench-same-run bench-scale bench-tokenise bench-memory bench-checkpoint

demo: .venv/installed
	$(BIN)/python examples/tiny_gpt.py

# Many tests start Python afresh, which must not compile the sources each time.
test: .venv/installed
	$(BIN)/python -m compileall -q src tests
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m 'not extended and not gpu'

test-extended: .venv/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m 'extended and not gpu and not exhaustive'

test-exhaustive: .venv/installed
	$(SIMULATED) 4 $(BIN)/python $(GPU_TESTS) -m exhaustive
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m 'exhaustive and not gpu'

GPU_TESTS := -m pytest -q -n 2 --dist worksteal $(wildcard tests/test_gpu*.py) tests/test_simulated_cuda.py
SIMULATED := PYTHONPATH=tests $(BIN)/python -m simulated_cuda

# On this machine's GPUs. Without any, on simulated ones: most tests on 4, and the quick ones on 2 and on 1.
test-gpu: .venv/installed
	if $(BIN)/python -c 'import torch; exit(not torch.cuda.is_available())'; then $(BIN)/python $(GPU_TESTS); else \
		$(SIMULATED) 4 $(BIN)/python $(GPU_TESTS) -m 'not exhaustive' && \
		$(SIMULATED) 2 $(BIN)/python $(GPU_TESTS) -m 'not extended' && \
		$(SIMULATED) 1 $(BIN)/python $(GPU_TESTS) -m 'not extended'; fi

# It installs nothing, since a machine with a GPU may reach no network.
gpu-report:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/gpu_report.py

# The XLA environment has the oldest Python and torch that are supported, so it runs the core's quick tests too.
QUICK := $(foreach name,arguments loop data metrics manual reduction batchnorm sharding resume,$(wildcard tests/*/test_$(name).py))

engine_tests = $(patsubst %,tests/engines/test_%.py,$(1))

# Each takes minutes on a fresh machine and uses about one core, so `make -j` builds them side by side.
environments: system environment-xla environment-deepspeed-horovod environment-peers environment-clusters

system:
	engines/system.sh

environment-xla:
	engines/environment.sh xla

environment-%: .venv/installed system
	engines/environment.sh $*

test-engines: .venv/installed
	$(MAKE) -j 4 environments
	engines/test.sh clusters -n 2 --dist loadfile $(call engine_tests,ray hosts slurm notebook mpi)
	engines/test.sh peers -n 2 --dist worksteal $(call engine_tests,replace_lightning replace_transformers chat_templates lightning_parity services browser)
	engines/test.sh deepspeed-horovod -n 2 --dist worksteal $(call engine_tests,deepspeed deepspeed_finetune horovod)
	engines/test.sh xla -n 2 --dist worksteal $(call engine_tests,xla s3) $(QUICK)

# The test that is left out needs Lightning not to be installed.
test-ecosystem: .venv/installed
	engines/test.sh ecosystem -n 2 --dist worksteal tests/ecosystem --ignore tests/ecosystem/test_lightning_libraries.py
	engines/test.sh libraries -n 2 --dist worksteal tests/ecosystem/test_lightning_libraries.py
	engines/test.sh ecosystem -n 2 --dist worksteal tests -m 'not extended and not gpu' \
		--deselect tests/test_lightning/test_lightning.py::test_a_script_with_one_changed_line_runs_on_two_ranks
	engines/test.sh oldest -n 2 --dist worksteal tests/test_recipes/test_finetune.py tests/test_recipes/test_finetune_files.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	! grep -rn --include='*.py' 'trainer: Any' src

docs: .venv/installed
	$(BIN)/python -m mkdocs build --strict

soak: .venv/installed
	$(BIN)/python tests/soak.py

bench: .venv/installed
	$(BIN)/python -m compileall -q src
	$(BIN)/python benchmarks/speed/run.py $(PARTS)

bench-checkpoint: .venv/installed
	$(BIN)/python benchmarks/checkpoint.py

bench-same-run: .venv/installed
	PYTHONPATH=$$PWD/src "$$(engines/environment.sh peers)/bin/python" benchmarks/same_run.py

bench-scale: .venv/installed
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/messages.py

bench-tokenise: .venv/installed
	$(BIN)/python benchmarks/tokenise.py

bench-memory: .venv/installed
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/memory.py --exact
	$(BIN)/python benchmarks/long_sequence.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,docs,report,transformers]'
	touch $@
