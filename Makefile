# libtorch comes from the PyTorch wheel, installed once into the user's cache folder.
TORCH_VERSION := 2.15.0
PYTHON ?= python3
VENV ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/samerun/torch-$(TORCH_VERSION)

export PATH := $(VENV)/bin:$(PATH)
export LIBTORCH_USE_PYTORCH := 1

TORCH := $(VENV)/.installed-torch
TOOLS := $(VENV)/.installed-tools-$(firstword $(shell cksum requirements-dev.txt))
FRAMEWORKS := $(VENV)/frameworks-$(firstword $(shell cksum requirements-frameworks.txt))
# The wheel needs no PyTorch, so its tools have an environment of their own.
WHEEL_TOOLS := $(dir $(VENV))wheel-$(firstword $(shell cksum requirements-wheel.txt))
# The oldest PyTorch that the README promises.
OLDEST := $(dir $(VENV))torch-2.6.0
OLDEST_TOOLS := $(OLDEST)/.installed-tools-$(firstword $(shell cksum requirements-dev.txt))
SAMERUN := target/release/samerun
DEMO_LOG := target/demo.jsonl

# Everything uses the release profile: each profile would compile libtorch's bindings again.
CARGO_FLAGS := --release --locked

.PHONY: build demo package wheel check-wheel chromium linters golden test test-long test-frameworks test-all test-oldest lint bench bench-kernel bench-causes bench-check bench-guard bench-rounding bench-widen bench-verify bench-tokens stress

build: $(TORCH)
	cargo build $(CARGO_FLAGS)

demo: build
	$(SAMERUN) train --model gpt2-nano --num-steps 200 --generate-log $(DEMO_LOG) --force
	$(SAMERUN) train --compare-log $(DEMO_LOG)
	$(SAMERUN) train --compare-log $(DEMO_LOG) --inject bit-flip@172; test $$? -eq 1

# Rewrites the reference logs. Any change in them is a change to what old logs replay as.
golden: build
	for log in golden/*.jsonl; do \
	  $(SAMERUN) train --model $$(basename $$log .jsonl) --portable --num-steps 6 --calibrate --anonymous \
	    --generate-log $$log --force || exit; \
	done

# Installs the Python package, as a user would get it, beside that PyTorch.
package: $(TOOLS)
	rm -rf target/wheels
	$(VENV)/bin/maturin build --release --out target/wheels
	$(VENV)/bin/python -m pip install --force-reinstall target/wheels/*.whl

# One wheel for Python 3.10 and later. Zig links it against glibc 2.17, whatever this machine has.
wheel: $(WHEEL_TOOLS)/.installed
	rm -rf dist
	PATH="$(WHEEL_TOOLS)/bin:$$PATH" maturin build --release --zig --compatibility manylinux2014 --out dist
	$(WHEEL_TOOLS)/bin/auditwheel show dist/*.whl | tr '\n' ' ' | grep -E 'platform tag: +"manylinux_2_17_'

# Installs that wheel, and then this commit by its git URL, and runs the README's example outside the checkout.
check-wheel: wheel $(TORCH)
	ci/check-install $(VENV) dist/*.whl
	ci/check-install $(VENV) "git+file://$(CURDIR)@$$(git rev-parse HEAD)"

# The tests of the HTML page look at it in a browser.
chromium:
	@ci/install-chromium

linters:
	cargo fmt --version || rustup component add rustfmt
	cargo clippy --version || rustup component add clippy

test: package chromium
	cargo test $(CARGO_FLAGS)
	$(VENV)/bin/pytest --numprocesses auto --maxprocesses 4

test-long: package
	$(VENV)/bin/pytest --numprocesses auto --maxprocesses 4 -m long

# The heavy packages get a folder of their own, since other packages behave otherwise once they can import them.
test-frameworks: package $(FRAMEWORKS)
	PYTHONPATH=$(FRAMEWORKS) $(VENV)/bin/pytest -m frameworks

test-all: test test-long test-frameworks

test-oldest: build package chromium $(OLDEST_TOOLS)
	$(OLDEST)/bin/python -m pip install --force-reinstall target/wheels/*.whl
	$(OLDEST)/bin/python -m pytest --numprocesses auto --maxprocesses 4

lint: $(TOOLS) linters
	cargo fmt --all --check
	rustfmt --edition 2024 --check fuzz/fuzz_targets/*.rs
	cargo clippy $(CARGO_FLAGS) --all-targets --workspace -- -D warnings
	cargo clippy $(CARGO_FLAGS) --all-targets --no-default-features -- -D warnings
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

# The figures in docs/performance.md. They need an idle machine.
bench: build package
	cargo bench --locked --bench fingerprint --bench shards
	$(VENV)/bin/python benches/overhead.py
	$(VENV)/bin/python benches/reading.py

# The counts in docs/gpu.md. They need no GPU.
bench-kernel: package
	$(VENV)/bin/python benches/kernel.py

# The figures in docs/check.md.
bench-check: build package
	for part in faults clean script; do $(VENV)/bin/python benches/health.py $$part || exit; done

# The score in docs/verdicts.md.
bench-causes: package
	$(VENV)/bin/python benches/causes.py

# The trials in docs/guard.md.
bench-guard: package
	$(VENV)/bin/python benches/guard.py
	$(VENV)/bin/python benches/operators.py
	$(VENV)/bin/python benches/nodes.py

# The figures in docs/rounding.md. They download a small pretrained model.
bench-rounding: build package
	$(VENV)/bin/python benches/families.py
	$(VENV)/bin/python benches/rounding.py

# The figures in docs/widen.md. They download two small pretrained models.
bench-widen: package
	$(VENV)/bin/python benches/widen.py

# The figures in docs/verify.md.
bench-verify: package
	$(VENV)/bin/python benches/verify.py

# The figures in docs/tokens.md. They download two small pretrained models.
bench-tokens: package
	$(VENV)/bin/python benches/tokens.py

# The trials in docs/reliability.md.
stress: build package
	$(VENV)/bin/python benches/cluster.py
	$(VENV)/bin/python benches/stress.py

$(TORCH):
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install torch==$(TORCH_VERSION) numpy
	touch $@

$(TOOLS): $(TORCH)
	$(VENV)/bin/python -m pip install torch==$(TORCH_VERSION) -r requirements-dev.txt
	touch $@

$(OLDEST_TOOLS):
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install torch==2.6.0 torchvision==0.21.0 $$(grep -Ev '^#|^torchvision' requirements-dev.txt)
	touch $@

$(WHEEL_TOOLS)/.installed:
	$(PYTHON) -m venv $(WHEEL_TOOLS)
	$(WHEEL_TOOLS)/bin/python -m pip install -r requirements-wheel.txt
	touch $@

$(FRAMEWORKS): | $(TOOLS)
	DS_ACCELERATOR=cpu $(VENV)/bin/python -m pip install --no-deps --no-build-isolation \
	  --target $@ -r requirements-frameworks.txt
