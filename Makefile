PYTHON ?= python3
UV := .tools/uv/bin/uv
export PATH := $(CURDIR)/.venv/bin:$(PATH):$(CURDIR)/.tools/lint/bin
export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: repro check test lint pytest test-fast ui pins tools compiled

repro: compiled
	.venv/bin/stopwell check
	.venv/bin/dvc repro

check:
	$(MAKE) test MARKERS="not extended"

test:
	$(MAKE) --jobs=2 compiled tools
	$(MAKE) --jobs=2 lint pytest

lint: compiled
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

pytest: compiled
	.venv/bin/pytest -n 2 --dist loadgroup --durations=10 -m "$(MARKERS)"

test-fast: compiled
	.venv/bin/pytest -n 2 --dist loadgroup -m "not slow"

ui: .venv/installed
	.venv/bin/stopwell ui

# From another folder, since pyenv would read .python-version here and ask for a Python that uv has yet to fetch.
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.tools/uv"
	.tools/uv/bin/pip install --quiet "$$(grep '^uv==' constraints.txt)"

.venv/python-version: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed --no-project --python "$$(cat .python-version)" .venv
	cp .python-version $@

# Without bytecode, every stage would compile its libraries anew wherever Python cannot cache them.
.venv/installed: .venv/python-version pyproject.toml constraints.txt | $(UV)
	$(UV) pip install --quiet --python .venv --compile-bytecode -c constraints.txt -e '.[dev]'
	touch $@

compiled: .venv/installed
	.venv/bin/python -m compileall -q src

# Two tests need programs that pip does not have. Where these cannot be installed, those tests skip and say so.
tools:
	command -v chromium || [ "$$(id -u)" != 0 ] || ! command -v apt-get || (apt-get update -qq && apt-get install -qqy --no-install-recommends chromium > /dev/null)
	command -v actionlint || ! command -v micromamba || micromamba create -qy -p "$(CURDIR)/.tools/lint" -c conda-forge actionlint shellcheck

# The latest release of every library, for every platform.
pins: | $(UV)
	$(UV) pip compile --quiet --upgrade --universal --no-header --no-annotate --python "$$(cat .python-version)" --extra dev pyproject.toml -o constraints.txt
