# Each target sets up what it needs under .tools and target. docs/testing.md says what each one covers.

TOOLS := python3 scripts/tools.py
WASM := --target wasm32-unknown-unknown
# func-e brings its own Envoy.
ENVOY := $(if $(shell command -v func-e),,envoy)
E2E := cargo test --locked --workspace --test e2e
# The tests mostly wait, so more of them run at once than there are cores.
export RUST_TEST_THREADS ?= 6
# Each API server lives for seconds, and would spend a sixth of them collecting garbage.
export GOGC ?= 400
ON_EVERY_BUILD := $(shell awk '/^[a-z]/ {print $$1}' tests/e2e/on_every_build.txt)
NOT_FOR_EXT_PROC := $(shell awk '/^[a-z]/ {print "--skip=" $$1}' tests/e2e/not_for_ext_proc.txt)
# This test keeps two cores busy copying 3.2 GB. Beside others, its deadline would measure their load and not a hang.
ALONE := a_hundred_large_uploads
RUN_BENCH := ulimit -n 8192; target/release/podpick-bench $(if $(EPP),--epp $(abspath $(EPP)))

.PHONY: build demo dist push tools test-tools test test-kube test-oldest test-import test-istio test-upgrade test-envoy-gateway
.PHONY: test-agentgateway test-monitoring test-engine test-recordings test-packages test-image test-install lint bench-tools bench bench-routing race search generate faulty chaos soak fuzz

build:
	@$(TOOLS) wasm-target
	cargo build --locked --release --package podpick
	target/release/podpick render module > podpick.wasm
	target/release/podpick render module --module native > libpodpick.so

demo:
	@$(TOOLS) wasm-target $(ENVOY)
	cargo build --locked --release --package podpick --package podpick-harness --bin podpick --bin demo
	target/release/demo target/release/podpick

dist: build
	scripts/dist.sh target/release/podpick dist
ifeq ($(shell uname -s),Linux)
	@$(TOOLS) images packagers
	scripts/dist_deploy.sh target/release/podpick dist
	scripts/dist_packages.sh target/release/podpick dist
endif

push:
	@$(TOOLS) images
	PLAIN_HTTP=$(PLAIN_HTTP) scripts/push.sh dist $(REGISTRY)

tools:
	@$(TOOLS) envoy oldest-envoy kubernetes

test-tools: tools
	@$(TOOLS) wasm-target clients images

test: test-tools faulty
	@$(TOOLS) wasm-runner
	PATH="$(CURDIR)/.tools/bin:$$PATH" cargo test --locked --package podpick-core --lib $(WASM)
	PODPICK_TEST_MODULE=native cargo test --locked --workspace -- --skip=$(ALONE)
	PODPICK_TEST_MODULE=wasm $(E2E) -- $(ON_EVERY_BUILD) --skip=$(ALONE)
	@sed -n 's/^[a-z]/skipped behind the picker: &/p' tests/e2e/not_for_ext_proc.txt
	PODPICK_TEST_MODULE=ext-proc $(E2E) -- $(ON_EVERY_BUILD) $(NOT_FOR_EXT_PROC) --skip=$(ALONE)
	for module in native wasm ext-proc; do PODPICK_TEST_MODULE=$$module $(E2E) -- $(ALONE) || exit; done
	cargo build --locked --workspace --all-targets
	target/debug/podpick-chaos --podpick target/debug/podpick --short

test-kube: test-tools
	PODPICK_TEST_MODULE=native PODPICK_TEST_CRDS="$(abspath $(CRDS))" $(E2E) kube::

WITH_SERVER_KEYS := server_keys:: one_file::one_file_has
test-oldest: test-tools
	@echo "skipped: native:: needs Envoy 1.40, and $(WITH_SERVER_KEYS) need 1.37"
	ENVOY_PATH="$(CURDIR)/.tools/bin/envoy-oldest" $(E2E) -- $(addprefix --skip=,native:: $(WITH_SERVER_KEYS)) $(TESTS)

test-import: test-tools
	PODPICK_TEST_MODULE=native EPP_CONFIGS="$(abspath $(EPP_CONFIGS))" $(E2E) import::upstream -- --ignored

test-istio: test-tools
	ISTIOD="$(abspath $(ISTIOD))" ISTIO_AGENT="$(abspath $(ISTIO_AGENT))" $(E2E) -- --ignored istio::real istio::connections

test-upgrade: test-tools
	ISTIOD="$(abspath $(ISTIOD))" ISTIO_AGENT="$(abspath $(ISTIO_AGENT))" RELEASE="$(abspath $(RELEASE))" \
	  $(E2E) istio::upgrade -- --ignored

test-envoy-gateway: test-tools
	ENVOY_GATEWAY="$(abspath $(ENVOY_GATEWAY))" ENVOY_GATEWAY_CRDS="$(abspath $(ENVOY_GATEWAY_CRDS))" \
	  $(E2E) envoy_gateway -- --ignored

test-agentgateway: test-tools
	AGENTGATEWAY="$(abspath $(AGENTGATEWAY))" $(E2E) agentgateway:: -- --ignored

test-engine: test-tools
	ENGINE="$(ENGINE)" SERVER="$(abspath $(SERVER))" MODEL="$(abspath $(MODEL))" RECORD="$(RECORD)" \
	  $(E2E) engines::$(or $(TESTS),suite) -- --ignored --nocapture --test-threads 1

test-recordings: test-tools
	VLLM_RECORDINGS="$(abspath $(VLLM_RECORDINGS))" $(E2E) recordings:: -- --ignored

CHROMIUM ?= chromium
PROMTOOL ?= promtool
PROMETHEUS ?= $(subst promtool,prometheus,$(PROMTOOL))
# The page is the same on every build. Six Envoys that compile wasm beside six browsers would starve their streams.
test-monitoring: test-tools
	PROMTOOL="$(PROMTOOL)" PROMETHEUS="$(PROMETHEUS)" $(E2E) -- monitoring:: prometheus:: --ignored
	PODPICK_TEST_MODULE=native CHROMIUM="$(CHROMIUM)" $(E2E) -- page:: --ignored

test-packages: test-tools
	@$(TOOLS) packagers
	$(E2E) packages:: -- --ignored

REGISTRY_SERVER ?= docker-registry
test-image: test-tools
	REGISTRY_SERVER="$(REGISTRY_SERVER)" $(E2E) image:: -- --ignored

test-install: test-tools
	$(E2E) cargo_install -- --ignored

lint:
	@$(TOOLS) wasm-target linters
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	cargo clippy --locked --package podpick-wasm --package podpick-core --package podpick-floor --all-targets $(WASM) -- -D warnings
	python3 scripts/check_dependencies.py
	python3 scripts/check_imports.py
	.tools/bin/ruff check .
	.tools/bin/ruff format --check .
	PYTHONPATH=.tools/bin/mypy-package python3 -m mypy --strict scripts

bench-tools: tools
	@$(TOOLS) wasm-target peers
	cargo build --locked --profile module --package podpick-floor --target-dir target/floor
	cargo build --locked --profile module --package podpick-floor --target-dir target/floor $(WASM)
	cargo build --locked --release --workspace

bench: bench-tools
	$(RUN_BENCH) $(BENCH)

bench-routing: bench-tools
	$(RUN_BENCH) routing $(addprefix --trace ,$(TRACES)) $(BENCH)

race: bench-tools
	mkdir -p target/bench
	$(RUN_BENCH) race $(if $(VLLM),--vllm $(abspath $(VLLM))) $(BENCH) -- --out target/bench/race $(COMPARE)

search:
	cargo run --locked --release --package podpick-replay -- $(SEARCH)

# The modules that trap on request.
faulty:
	@$(TOOLS) wasm-target
	cargo build --locked --target-dir target/faulty --features faults --package podpick-wasm $(WASM)
	cargo build --locked --target-dir target/faulty --features faults --package podpick-native

chaos: tools faulty
	cargo build --locked --release --workspace
	target/release/podpick-chaos $(CHAOS)

soak: tools
	@$(TOOLS) wasm-target
	cargo build --locked --release --workspace
	target/release/podpick-chaos --soak 1000000 $(CHAOS)

# Needs a nightly toolchain and cargo-fuzz.
SECONDS ?= 60
fuzz:
	for target in json_request grpc_request response metrics_page; do \
	  cargo +nightly fuzz run --fuzz-dir tests/fuzz --target-dir target/fuzz --sanitizer none --debug-assertions \
	    --features libfuzzer-sys,libfuzzer-sys/link_libfuzzer $$target -- \
	    -dict=tests/fuzz/words.dict -max_total_time=$(SECONDS) -verbosity=0 -print_final_stats=1 || exit; \
	done

# Rewrites the checked-in files that `podpick render` and the chart make.
generate: test-tools
	PODPICK_REGENERATE=1 $(E2E) generated
