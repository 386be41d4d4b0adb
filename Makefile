VERSION_CHECK := -c 'import sys; sys.exit(sys.version_info < (3, 15))'
PYTHON ?= $(firstword $(foreach name,python3 python3.15 python,\
	$(shell $(name) $(VERSION_CHECK) 2>/dev/null && echo $(name))))
# For two of the benchmarks' peers, whose dependencies have no wheels for Python 3.15: Evidently (pandas < 3) and
# Quix Streams (rocksdict, orjson, confluent-kafka < 2.16).
PEER_PYTHON ?= python3.14
# NannyML supports no later version.
NANNYML_BASE_PYTHON ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin
# Wheels only: a version that has no wheel fails at once, instead of compiling for minutes.
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check --only-binary :all:
INSTALL := $(PIP_INSTALL) --constraint constraints.txt --editable
PRODUCERS := $(PIP_INSTALL) --upgrade --no-deps --ignore-requires-python -r tests/producers/requirements.txt --target
export DO_NOT_TRACK := 1
export NML_DISABLE_USAGE_LOGGING := 1

.PHONY: demo test lint bench example dashboards install check-venv
demo: install
	@$(BIN)/trimtab demo

test: $(VENV)/with-dev
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(TESTS)

lint: $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Evidently, NannyML and Quix Streams need older libraries than the project does, so they have environments of their own.
# Each is installed only if BENCH is empty or names the benchmark that runs it.
bench: $(VENV)/bench/ready \
		$(if $(filter drift,$(or $(BENCH),drift)),$(VENV)/evidently/ready) \
		$(if $(filter quality,$(or $(BENCH),quality)),$(VENV)/nannyml/ready) \
		$(if $(filter worker,$(or $(BENCH),worker)),$(VENV)/quix/ready)
	PYTHONPATH=tests $(VENV)/bench/bin/python -m benchmarks $(BENCH)

# make example NAME=capacity OUT=out [TRACES=folder] [ARGS="--bootstrap-servers localhost:9092"]
example: $(VENV)/with-examples
	@$(BIN)/python -m examples $(NAME) $(if $(OUT),--out "$(OUT)") $(if $(TRACES),--traces "$(TRACES)") $(ARGS)

# Also the Prometheus rules and the runbook, which link to them.
dashboards: $(VENV)/with-dev
	$(BIN)/python -m dashboards

install: $(VENV)/with-core

$(BIN)/pip:
	$(if $(PYTHON),,$(error trimtab needs Python 3.15 or later. Name one: make PYTHON=/path/to/python))
	@$(PYTHON) $(VERSION_CHECK) || { echo "trimtab needs Python 3.15 or later, which PYTHON=$(PYTHON) is not." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

check-venv: $(BIN)/pip
	@$(BIN)/python $(VERSION_CHECK) || { echo "$(VENV) does not have Python 3.15 or later. Delete it and run make again." >&2; exit 1; }

$(VENV)/with-core: pyproject.toml constraints.txt | check-venv
	@echo "Installing trimtab into $(VENV)"
	@$(BIN)/python $(INSTALL) . && touch $@

$(VENV)/with-dev: pyproject.toml constraints.txt tests/producers/requirements.txt | check-venv
	@echo "Installing trimtab and its test tools into $(VENV)"
	@$(BIN)/python $(PRODUCERS) $(VENV)/producers
	@$(BIN)/python $(INSTALL) '.[dev]' && touch $@ $(VENV)/with-core $(VENV)/with-examples

$(VENV)/with-examples: pyproject.toml constraints.txt | check-venv
	@echo "Installing trimtab and the examples' libraries into $(VENV)"
	@$(BIN)/python $(INSTALL) '.[examples]' && touch $@ $(VENV)/with-core

$(VENV)/bench/ready: pyproject.toml constraints.txt tests/producers/requirements.txt | check-venv
	$(BIN)/python -m venv --clear $(@D)
	$(@D)/bin/python $(PRODUCERS) $(@D)/producers
	$(@D)/bin/python $(INSTALL) '.[bench]' && touch $@

$(VENV)/evidently/ready: REQUIREMENTS := 'evidently>=0.7.23' 'pandas<3'
$(VENV)/quix/ready: REQUIREMENTS := 'quixstreams>=3.28.2'
$(VENV)/evidently/ready $(VENV)/quix/ready: | check-venv
	@$(PEER_PYTHON) -c '' || { echo "$(@D) needs Python 3.14. Name one: make bench PEER_PYTHON=/path/to/python" >&2; exit 1; }
	$(PEER_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP_INSTALL) $(REQUIREMENTS) && touch $@

# NannyML imports statsmodels without declaring it. The upper bounds keep its libraries near the time of its last release.
$(VENV)/nannyml/ready: | check-venv
	@$(NANNYML_BASE_PYTHON) -c '' || { echo "$(@D) needs Python 3.12. Name one: make bench NANNYML_BASE_PYTHON=/path/to/python" >&2; exit 1; }
	$(NANNYML_BASE_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP_INSTALL) 'nannyml>=0.13.1' statsmodels 'numpy<2.4' 'pandas<3' 'scikit-learn<1.8' && touch $@
