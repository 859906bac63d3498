# Every target sets up what it needs, in the virtual environment VENV.
VENV ?= .venv
PYTHON ?= python3
# More for pip to install, such as torch==2.11.0, and extras beside dev, such as cu12.
PINS ?=
EXTRAS ?=
PYTEST_ARGS ?=
# Where test-versions keeps its environments.
VERSIONS ?= $(VENV)/versions

RUN = $(VENV)/bin/python -m
# Named after everything that decides what is installed, since a fresh clone's file times say nothing.
STAMP := $(VENV)/installed-$(firstword $(shell echo '$(CURDIR) $(PINS) $(EXTRAS)' | cat - setup.py | cksum))

.PHONY: test demo lint test-versions

test: $(STAMP)
	$(RUN) pytest -n 2 $(PYTEST_ARGS)

demo: $(STAMP)
	$(RUN) fuser demo

lint: $(STAMP)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

# The oldest torch, the CUDA 12 compiler and bindings, and the newest torch.
test-versions:
	$(MAKE) test VENV=$(VERSIONS)/torch2.11 PINS=torch==2.11.0
	$(MAKE) test VENV=$(VERSIONS)/torch2.13 PINS=torch==2.13.0 EXTRAS=cu12
	$(MAKE) test VENV=$(VERSIONS)/torch2.14 PINS=torch==2.14.1

$(STAMP):
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(RUN) pip install --quiet $(PINS) --editable '.[dev$(EXTRAS:%=,%)]'
	rm -f $(VENV)/installed-*
	touch $@
