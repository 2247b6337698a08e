# Each target sets up what it needs under .tools and target.

TOOLS := python3 scripts/tools.py
WASM := --target wasm32-unknown-unknown
# func-e brings its own Envoy.
ENVOY := $(if $(shell command -v func-e),,envoy)

.PHONY: build demo test test-kube lint bench tools generate

build:
	@$(TOOLS) wasm-target
	cargo build --locked --release --package podpick
	target/release/podpick render module > podpick.wasm

demo: build
	@$(TOOLS) $(ENVOY)
	cargo run --locked --package podpick-harness --bin demo -- target/release/podpick

tools:
	@$(TOOLS) envoy oldest-envoy kubernetes

test: tools
	@$(TOOLS) wasm-target wasm-runner
	PATH="$(CURDIR)/.tools/bin:$$PATH" cargo test --locked --package podpick-core --lib $(WASM)
	cargo test --locked --workspace

# The Kubernetes tests alone. CRDS=folder runs them on the CRDs under it in place of tests/fixtures/crds.
test-kube: tools
	@$(TOOLS) wasm-target
	PODPICK_TEST_CRDS="$(abspath $(CRDS))" cargo test --locked --workspace --test e2e kube::

lint:
	@$(TOOLS) wasm-target linters
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --package podpick-wasm --package podpick-core --all-targets $(WASM) -- -D warnings
	python3 scripts/check_dependencies.py
	.tools/bin/ruff check .
	.tools/bin/ruff format --check .
	PYTHONPATH=.tools/bin/mypy-package python3 -m mypy --strict scripts

bench: build tools
	ulimit -n 8192; cargo run --locked --release --package podpick-bench -- --podpick target/release/podpick $(BENCH)

# Rewrites the checked-in files that `podpick render` makes.
generate:
	PODPICK_REGENERATE=1 cargo test --locked --workspace --test e2e generated
