PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
LOCK_FILE := requirements-lock.txt

# Override these variables as in `make ablation IMAGES=coco/train2017 NPROC=8`.
IMAGES ?= data/coco/train2017
DATA ?= data
CACHE ?= cache
RUNS ?= runs
RECIPE ?= b16-35
GRID ?=
NPROC ?= 1
REPEATS ?= 1
WEIGHTS ?= 0.3,1
PUBLISHED ?= voc21 context60 coco-object voc20 context59 coco-stuff cityscapes ade150
SOURCES ?= none blur sd sd-mean sam ijepa
BENCHMARKS ?= voc21 coco-stuff ade150
EXTRACT_OPTIONS ?=
ABLATE_OPTIONS ?=
GPU_CHECK_OPTIONS ?=
BASELINE ?=
LOCK_OPTIONS ?=

LAUNCH = $(if $(filter 1,$(NPROC)),$(BIN)/attncache,$(BIN)/torchrun --standalone --nproc-per-node $(NPROC) -m attncache)
SHARED_TEACHERS = $(shell $(BIN)/python -c 'import sys, attncache; \
	print(*attncache.load_recipe(sys.argv[1]).list_shared_teachers())' "$(RECIPE)")
EXTRACT = $(LAUNCH) extract "$(IMAGES)" --cache "$(CACHE)" --recipe "$(RECIPE)" $(addprefix --grid ,$(GRID)) \
	$(addprefix --teacher ,$(SHARED_TEACHERS) $(filter-out none blur,$(1))) \
	$(if $(filter sd-mean,$(1)),--set teachers.sd-mean.fusion=mean) $(EXTRACT_OPTIONS)
ABLATE = $(LAUNCH) ablate --cache "$(CACHE)" --out "$(RUNS)" --repeats $(REPEATS) $(addprefix --source ,$(1)) \
	$(if $(filter %.toml,$(RECIPE)),--recipe "$(RECIPE)" $(addprefix --set view.grid=,$(GRID))) \
	$(addprefix --benchmark ,$(BENCHMARKS)) $(if $(BENCHMARKS),--data "$(DATA)") $(ABLATE_OPTIONS)

.PHONY: install lock demo test test-slow stress lint gpu-check bench bench-commands bench-cache bench-eval
.PHONY: bench-host bench-segfix bench-mpvit bench-focus extract ablation sweep report quick-benchmarks

install: .venv/installed

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint $(LOCK_FILE) uv

.venv/installed: pyproject.toml $(LOCK_FILE) | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --requirements $(LOCK_FILE) \
		--build-constraints $(LOCK_FILE) --compile-bytecode --editable ".[dev]"
	touch $@

# Keeps the pins that satisfy pyproject.toml. LOCK_OPTIONS=--upgrade takes the latest releases.
lock: | $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python $(BIN)/python \
		--python-version $(shell cat .python-version) --annotation-style line \
		--custom-compile-command "make lock" --quiet --output-file $(LOCK_FILE) $(LOCK_OPTIONS)

demo: install
	$(BIN)/attncache demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

test-slow: install
	$(BIN)/pytest -m slow

stress: install
	$(BIN)/pytest -m stress
	$(BIN)/python -m benchmarks.memory

lint: install
	$(BIN)/ruff check src tests benchmarks examples
	$(BIN)/ruff format --check src tests benchmarks examples
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.speed --out bench.json

# Installs nothing: it uses .venv if there is one, and otherwise the active environment.
gpu-check:
	PYTHONPATH="src$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(wildcard $(BIN)/python),python3) \
		-m benchmarks.gpu_check --out bench-gpu $(GPU_CHECK_OPTIONS)

bench-commands: install
	$(BIN)/python -m benchmarks.commands --out bench-commands.json

bench-host: install
	$(BIN)/python -m benchmarks.host_overhead "$(IMAGES)" $(addprefix --baseline ,$(BASELINE)) --out bench-host.json

bench-cache: install
	$(BIN)/python -m benchmarks.read --out bench-read.json
	$(BIN)/python -m benchmarks.scale --out bench-scale.json

bench-eval: install
	$(BIN)/python -m benchmarks.evaluation "$(DATA)"

bench-segfix: install
	$(BIN)/python -m benchmarks.segfix "$(DATA)"

bench-mpvit: install
	$(BIN)/python -m benchmarks.mpvit speed

bench-focus: install
	$(BIN)/python -m benchmarks.focus

extract: install
	$(call EXTRACT,$(SOURCES))

ablation-none ablation-blur ablation-sd ablation-sd-mean ablation-sam ablation-ijepa: ablation-%: install
	$(call EXTRACT,$*)
	$(call ABLATE,$*)

ablation: extract
	$(call ABLATE,$(SOURCES))
	$(BIN)/attncache report "$(RUNS)"

sweep: extract
	$(call ABLATE,$(SOURCES)) --vary loss.refine_weight=$(WEIGHTS)
	$(BIN)/attncache report "$(RUNS)"

# `quick` on all of IMAGES, scored on the eight benchmarks whose mean papers report.
quick-benchmarks: RECIPE = quick
quick-benchmarks: BENCHMARKS = $(PUBLISHED)
quick-benchmarks: install
	$(call EXTRACT,none)
	$(call ABLATE,none) --protocol proxyclip
	$(BIN)/attncache report "$(RUNS)"

report: install
	$(BIN)/attncache report "$(RUNS)"
