PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: run test lint

# Pass more flags as: make run FLAGS="--weights int4g32 --inputs none"
run: $(READY)
	$(BIN)/accelerate launch --quiet recipes/llama_qat.py --weights nvfp4 --inputs nvfp4 $(FLAGS)

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadgroup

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
