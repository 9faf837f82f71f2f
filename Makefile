PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
OLDEST := .venv/oldest

.PHONY: run install test test-oldest lint

# Pass more flags as: make run FLAGS="--weights int4g32 --inputs none"
run: $(READY)
	$(BIN)/accelerate launch --quiet recipes/llama_qat.py --weights nvfp4 --inputs nvfp4 $(FLAGS)

# The recipe takes OMP_NUM_THREADS=1 for accelerate's default, so pass your choice on by another name.
ifdef OMP_NUM_THREADS
run: export MKL_NUM_THREADS ?= $(OMP_NUM_THREADS)
endif

install: $(READY)

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadgroup

# The main path, with each dependency but torch at the lowest version that pyproject.toml allows.
# Pytest would otherwise load plugins that only the newer versions in .venv have.
test-oldest: $(OLDEST)/.ready
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(OLDEST)/bin/python -m pytest -q -p xdist.plugin -n 2 \
		--dist loadgroup @.ci/oldest_tests.txt

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy -p qat
	$(BIN)/mypy recipes scripts

$(READY): pyproject.toml constraints.txt setup.py $(wildcard qtypes/kernels/cpp/*)
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

# This environment holds only the old versions. It finds the rest, torch above all, in .venv.
$(OLDEST)/.ready: $(READY) .ci/lower_bounds.py
	$(BIN)/python -m venv --clear --without-pip $(OLDEST)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(OLDEST)/bin/python -c 'import site; print(site.getsitepackages()[0])')/newest.pth"
	$(BIN)/python .ci/lower_bounds.py > $(OLDEST)/requirements.txt
	$(OLDEST)/bin/python -m pip install -q --no-compile --no-warn-conflicts -r $(OLDEST)/requirements.txt
	touch $@
