# `make help` lists the targets. Downloads and builds are cached outside the checkout.
SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.NOTPARALLEL:

export GLEANER_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/gleaner
export CARGO_TARGET_DIR ?= $(GLEANER_CACHE)/target

IMAGE ?= localhost/gleaner:0.1.0
export ARCHITECTURES ?= amd64
BUILDER ?= $(shell command -v docker || command -v podman || echo buildah)
SCRIPTS = .ci/run cli/kubectl_complete-gleaner e2e/lab/lab e2e/lab/with-lab e2e/lab/*.sh $(filter-out %.txt,$(wildcard scripts/*))

# The suite, the lab's options, and the harness's.
in_lab = cargo test --locked --release --workspace --features gleaner-e2e/lab,gleaner-fleet/lab --test $(1) \
	--config 'target."cfg(all())".runner = "$(CURDIR)/e2e/lab/with-lab $(2)"' -- --test-threads 1 --nocapture $(3)

# These are compiled once more to be shipped, so their unit tests need not wait for the optimiser.
unoptimised = $(foreach it,operator agent router server,--config profile.release.package.gleaner-$(it).opt-level=0)

staged = $(MAKE) --no-print-directory --assume-old=tools --assume-old=stage

features = autoscalers:: budget:: dra:: evictions:: kueue:: schedules::

on_data = $(CARGO_TARGET_DIR)/release/bench-$(1) \
	--data $(or $(DATA),$(error set DATA to the folder of measurements)) --output target/bench/$(1).json $(BENCH_FLAGS)

.PHONY: help demo check test test-all lint test-unit test-arm test-server test-models test-azure test-triton test-api test-faults test-features test-lab test-ranks test-old-kernel test-emulator test-torchrun test-llm test-platform test-guides test-resilience test-gpus test-power chaos soak bench-scale bench-server bench-colocation bench-router bench-clocks bench-llm bench-energy lab-up lab-down image dist crds tools stage benchmarks

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand --tabs 18

demo: stage ## Run the examples in a throwaway cluster, and show what happens
	@e2e/lab/with-lab $(CARGO_TARGET_DIR)/release/demo

check: tools ## The quick loop: rustfmt, clippy and the unit tests, unoptimised
	cargo fmt --all --check
	cargo clippy --locked --all-targets -- --deny warnings
	cargo test --locked --quiet

# The suites with no guest mostly wait, so others run beside them. The guest needs the machine to itself.
test: stage ## Everything that CI runs
	$(staged) test-server test-triton test-unit >$(CARGO_TARGET_DIR)/beside.log 2>&1 & status=0; \
		$(staged) test-api test-faults lint || status=1; \
		wait $$! || status=1; cat $(CARGO_TARGET_DIR)/beside.log; exit $$status
	$(staged) test-lab test-platform

test-all: test test-arm test-models test-azure test-old-kernel test-emulator test-torchrun test-llm test-guides test-resilience test-gpus test-power chaos ## Every test there is

lint: tools ## rustfmt, clippy, shellcheck, ruff, mypy, the chart and its alerts
	cargo fmt --all --check
	cargo clippy --locked --release --workspace --all-targets --all-features -- --deny warnings
	shellcheck --external-sources $(SCRIPTS)
	scripts/python-env tests sh -c 'ruff format --check . && ruff check . && mypy'
	scripts/check-chart

test-unit: tools ## The Rust tests that need no cluster
	cargo test --locked --release --workspace $(unoptimised)

test-arm: ## The unit tests, cross-compiled for Arm and run under qemu-user
	scripts/cargo-arm test --no-fail-fast --lib --bins $(TEST_FLAGS)

test-server: stage ## gleaner-server against real clients, Python's ONNX Runtime and S3
	scripts/python-env tests pytest --quiet

test-triton: stage ## Real Triton on a simulated GPU, under the real agent and behind the real router
	@scripts/install-server triton
	scripts/python-env tests pytest --quiet --capture no e2e/gpu_servers/tests/test_triton.py

test-models: stage ## gleaner-server against Transformers and sentence-transformers, on models from the hub
	scripts/test-models

test-azure: stage ## Batch jobs on Azurite, which npm installs
	scripts/test-azure

test-api: stage ## The CRDs and the docs' manifests, on a control plane with no guest; and Argo CD's health checks
	scripts/python-env lua pytest --quiet e2e/argocd
	$(call in_lab,api,--no-node)

test-faults: stage ## The operator under faults, on a control plane with stand-in nodes
	$(call in_lab,faults,--no-node,$(addprefix --skip ,$(features) edits:: power::emulated))

test-features: stage ## On that control plane: autoscalers, Kueue, claims, evictions, schedules and the power budget
	$(call in_lab,faults,--no-node,$(features))

test-lab: stage ## The end-to-end tests, in a throwaway cluster
	$(call in_lab,cluster)

test-ranks: stage ## One of those alone: a job with bound ranks and no counter
	$(call in_lab,cluster,,ranks::)

test-old-kernel: export GLEANER_LAB_KERNEL = 6.1
test-old-kernel: test-ranks ## That test on Linux 6.1

test-emulator: stage ## The lab starts again when QEMU aborts during the boot, but not when a test fails
	scripts/test-emulator

test-torchrun: stage benchmarks ## A real torchrun job lends to MiniLM through the real agent and operator, natively
	scripts/bench-colocation torchrun

test-llm: stage ## Real vLLM on simulated GPUs, under the real agent and behind the real router
	@scripts/install-server vllm
	scripts/python-env tests pytest --quiet --capture no e2e/gpu_servers/tests/test_vllm.py

test-platform: stage ## The packaged chart, failover and tenants
	$(call in_lab,platform)

test-guides: stage ## Two of the guides, followed as they are written
	@scripts/install-server vllm
	scripts/python-env tests true
	$(call in_lab,guides)

test-resilience: stage ## Longer ones: kills, reclaims, rollouts, scaling and S3
	$(call in_lab,resilience)

test-gpus: stage ## Longer ones: clock safety, standbys and the energy plan
	$(call in_lab,gpus)

test-power: stage ## Node power against sushy-tools' emulator, with no guest
	scripts/python-env redfish true
	$(call in_lab,faults,--no-node,power::emulated)

chaos: export GLEANER_CHAOS_REPORT = $(CARGO_TARGET_DIR)/chaos.txt
chaos: stage ## Every fault, each with its recovery time
	@: >$(GLEANER_CHAOS_REPORT)
	$(call in_lab,faults,--no-node,--skip power::emulated)
	$(call in_lab,chaos)
	@cat $(GLEANER_CHAOS_REPORT)

soak: stage benchmarks ## Half an hour of churn; writes target/bench/soak.json
	e2e/lab/with-lab $(CARGO_TARGET_DIR)/release/soak $(BENCH_FLAGS)

bench-scale: stage benchmarks ## The operator with 1,000 stand-in nodes; writes target/bench/scale.json
	e2e/lab/with-lab --no-node $(CARGO_TARGET_DIR)/release/bench-scale $(BENCH_FLAGS)

bench-server: stage benchmarks ## gleaner-server against its peers; writes target/bench/server.json
	scripts/python-env bench python -m bench.server --output $(CURDIR)/target/bench/server.json $(BENCH_FLAGS)

bench-colocation: stage benchmarks ## What lending costs training; writes target/bench/colocation.json
	scripts/bench-colocation run $(BENCH_FLAGS)

bench-router: stage benchmarks ## The router against nginx; writes target/bench/router.json
	scripts/bench-router $(BENCH_FLAGS)

bench-clocks: benchmarks ## The clock governor against the measurements in DATA; writes target/bench/clocks.json
	$(call on_data,clocks)

bench-llm: benchmarks ## The governor, the balancer and the standbys on the LLM measurements in DATA; writes target/bench/llm.json
	$(call on_data,llm)

bench-energy: benchmarks ## The energy planner on the scenario in DATA; writes target/bench/energy.json
	$(call on_data,energy)

lab-up: stage ## Start a cluster with Gleaner installed, and keep it
	@e2e/lab/lab up
	@e2e/lab/lab helm install gleaner charts/gleaner --namespace gleaner-system --create-namespace --values e2e/lab/values.yaml
	@echo "Try: e2e/lab/lab kubectl apply -f examples/"

lab-down: ## Stop that cluster
	@e2e/lab/lab down

image dist: export PACKAGING_ONLY = 1

image: ## Build the image, as IMAGE, for ARCHITECTURES, and on BASE if that is set
	@scripts/install-tools && scripts/claim-build-cache && scripts/stage-image
	scripts/build-image "$(BUILDER)" $(IMAGE) $(if $(BASE),--build-arg BASE=$(BASE))

dist: image ## Package the chart, the image and the command line in target/dist
	scripts/dist "$(BUILDER)" $(IMAGE) target/dist

crds: ## Regenerate the CRDs and docs/reference.md from crds/src
	cargo build --release --bin generate-crds
	$(CARGO_TARGET_DIR)/release/generate-crds

tools:
	@scripts/install-tools
	@scripts/fetch-models
	@scripts/claim-build-cache

stage: tools
	@scripts/stage-image

benchmarks: tools
	cargo build --locked --release --workspace
