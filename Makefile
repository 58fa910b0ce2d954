# Needs only Python 3.11+ and make: uv is installed into .tools, and installs the rest from uv.lock.
PYTHON ?= python3
UV := .tools/bin/uv
# --inexact keeps what another target installed, such as CuPy.
RUN := $(UV) run --locked --inexact $(if $(EXTRA),--extra $(EXTRA))

.PHONY: install serve example test lint format openapi test-kernels test-processors test-plain test-arm test-oldest test-gpu test-load test-page test-clients test-deploy benchmark survey

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv==0.14.0

# The `gaussnode` command, in .venv/bin.
install: $(UV)
	$(RUN) --no-dev --extra plot python -m compileall -q service

serve: $(UV)
	$(RUN) --no-dev gaussnode serve $(ARGS)

example: $(UV)
	$(RUN) python examples/$(NAME).py $(ARGS)

# The kernels are compiled first, or each worker and server of the tests would compile its own.
test: lint
	$(RUN) python -m gaussnode.api.warm_up > /dev/null
	$(RUN) pytest -q -n 2 $(ARGS)

lint: $(UV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports --no-cache

format: $(UV)
	$(RUN) ruff format .
	$(RUN) ruff check --fix .

openapi: $(UV)
	$(RUN) python -m tests.support.spec

# Installs CuPy, and compiles its kernels with no GPU.
test-kernels: $(UV)
	$(RUN) --group kernels pytest -q -m kernels

# The CPU kernels as they are built for x86-64 processors with no AVX, and with AVX2 alone.
test-processors: $(UV)
	for name in x86-64 haswell; do \
	  NUMBA_CPU_NAME=$$name NUMBA_CPU_FEATURES= $(RUN) pytest -q -n 2 tests/engines tests/formulas || exit; \
	done

# The maths as a worker does it before its kernels are loaded. The series' fits take minutes that way, and are left out.
test-plain: $(UV)
	$(RUN) pytest -q -n 2 --plain tests/formulas tests/operations tests/graph --ignore tests/operations/test_series_fit.py \
	  -k "plain or test_series or test_probability"

# Tests that between them run every CPU kernel, on an emulated ARM server. Needs x86-64 Debian and micromamba.
test-arm: $(UV)
	.ci/arm -k "not strict and not blocks" $(ARGS) tests/engines/test_kernels.py tests/formulas \
	  tests/graph/test_models.py::test_a_chain_with_known_parameters_is_exact_and_forecasts \
	  tests/graph/test_models.py::test_a_hidden_markov_chain_with_known_parameters_is_the_sum_over_its_paths \
	  tests/operations/test_probability.py::test_many_gaussians_agree_with_scipy \
	  tests/operations/test_series.py::test_the_smoother_gives_the_covariance_of_neighbours \
	  tests/operations/test_series_fit.py::test_the_nile_has_durbin_and_koopmans_variances_from_any_start \
	  tests/operations/test_volatility.py::test_the_path_and_cost_against_an_exact_grid_smoother \
	  tests/wire/test_readers.py::test_every_number_is_rounded_as_python_rounds_it

# The tests again, on the oldest version of each dependency that pyproject.toml allows.
test-oldest: $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv-oldest
	$(UV) pip compile --quiet --resolution lowest-direct --no-deps -p .venv-oldest pyproject.toml > .venv-oldest/pins.txt
	$(UV) pip install --quiet -p .venv-oldest -r .venv-oldest/pins.txt -e . --group dev
	export NUMBA_CACHE_DIR=$(CURDIR)/.venv-oldest/numba; \
	  .venv-oldest/bin/python -m gaussnode.api.warm_up > /dev/null && .venv-oldest/bin/pytest -q -n 2 $(ARGS)

test-gpu: $(UV)
	$(UV) run --locked --inexact --extra $(or $(EXTRA),cuda13) python -m benchmarks.gpu

test-load: $(UV)
	$(RUN) pytest -q -m load

# Needs Chromium, Firefox, curl and jq.
test-page: $(UV)
	$(RUN) --group browser pytest -q -m page

# Needs Node.js, Go, Java, R and curl.
test-clients: $(UV)
	cd tests/clients/typescript && npm ci --no-audit --no-fund
	$(RUN) pytest -q -m clients

# Needs Docker or buildah, and kubectl, kube-apiserver, etcd and docker-compose.
test-deploy: $(UV)
	$(RUN) pytest -q -m deploy

benchmark: $(UV)
	benchmarks/run $(ARGS)

# The four models with default settings, beside plain baselines, on real data picked by a seed.
survey: $(UV)
	$(RUN) python -m benchmarks.survey $(ARGS)
