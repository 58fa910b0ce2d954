"""`make test-gpu`: the tests on the CuPy engine, and then its benchmark. It fails if there is no GPU."""

import importlib.util
import os
import subprocess
import sys

from gaussnode.engines.choice import Engines
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.operations.rehearsal import first_difference

# JAX would otherwise take most of the card's memory at its first call.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

engines = Engines(NumpyEngine())
engines.add_gpu(first_difference)
if engines.gpu is None:
    sys.exit(f"There is no GPU to test: {engines.why_no_gpu}.")
print(engines.gpu.xp.cuda.runtime.getDeviceProperties(0)["name"].decode(), flush=True)

suites = {
    "maths": ["tests/formulas", "tests/engines", "tests/operations", "tests/graph"],
    "HTTP with engine=gpu": ["tests/contract", "tests/test_client.py"],
}
failed = [
    name
    for name, paths in suites.items()
    if subprocess.run([sys.executable, "-m", "pytest", "-q", "-n", "4", "--gpu", *paths]).returncode
]
if failed:
    sys.exit(f"Failed on the GPU: {', '.join(failed)}.")
if absent := [name for name in ("torch", "jax") if importlib.util.find_spec(name) is None]:
    sys.exit(f"The tests pass. For the benchmark, install the CUDA builds of: {', '.join(absent)}.")

import jax  # noqa: E402
import torch  # noqa: E402

from benchmarks.gpu_table import table  # noqa: E402

if not torch.cuda.is_available() or jax.default_backend() != "gpu":
    sys.exit("The tests pass. For the benchmark, PyTorch and JAX must both be CUDA builds.")
table(engines)
