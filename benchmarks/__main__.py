"""Prints the tables of docs/benchmarks.md, and longer ones. Linux only; every request goes to loopback."""

import argparse
import os
import platform
import secrets
from importlib.metadata import version
from pathlib import Path

from benchmarks import servers

SECTIONS = (
    "start",
    "http",
    "overhead",
    "whole",
    "bulk",
    "small",
    "series",
    "graphs",
    "threads",
    "processors",
    "memory",
    "kernels",
)
parser = argparse.ArgumentParser(prog="make benchmark ARGS=", description=__doc__)
parser.add_argument("--only", nargs="+", choices=(*SECTIONS, "gpu-stand-in"), default=SECTIONS)
parser.add_argument("--route", default="", help="a pattern for the routes to time")
parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="draws the sizes and the data")
options = parser.parse_args()

# Before the peers are imported, so that each sizes its thread pools for one core.
os.sched_setaffinity(0, {servers.CLIENT_CORE})
from benchmarks import gpu_table, graphs, kernels, over_http, processors, routes, series, start  # noqa: E402
from benchmarks.cases import Cases  # noqa: E402
from benchmarks.low_rank import LowRankCases  # noqa: E402
from gaussnode.allocator import keep_freed_memory  # noqa: E402
from gaussnode.engines.choice import Engines  # noqa: E402
from gaussnode.engines.cpu import NumpyEngine  # noqa: E402
from tests.support.strict_engine import StrictEngine  # noqa: E402

# The peers in this process get the server's allocator settings and its one BLAS thread.
keep_freed_memory()
engine, cases = NumpyEngine(), Cases(options.seed)
processor = Path("/proc/cpuinfo").read_text().partition("model name")[2].splitlines()[0].strip("\t :")
packages = ", ".join(
    f"{name} {version(name)}" for name in ("numpy", "scipy", "torch", "jax", "scikit-learn", "statsmodels", "dynamax")
)
print(f"Seed {options.seed}; {processor}, {len(servers.CORES)} cores; Python {platform.python_version()}; {packages}.")

if "start" in options.only:
    start.table(cases, engine)
if "http" in options.only:
    with servers.gaussnode() as ours, servers.fastapi() as fastapi, servers.mlserver() as mlserver:
        over_http.bulk(cases, ours, fastapi, mlserver)
        over_http.small(cases, ours, fastapi, mlserver)
for section in ("overhead", "threads", "memory"):
    if section in options.only:
        getattr(over_http, section)(cases)
if {"whole", "bulk", "small"} & {*options.only}:
    with servers.gaussnode() as ours, servers.fastapi() as fastapi:
        plan = [*cases.plan(), *LowRankCases(options.seed).plan()]
        if "whole" in options.only:
            routes.whole_calls(cases, ours, options.route)
        if "bulk" in options.only:
            routes.bulk(plan, ours, options.route)
        if "small" in options.only:
            routes.small(plan, ours, fastapi, options.route)
for section, module in (("series", series), ("graphs", graphs)):
    if section in options.only:
        with servers.gaussnode() as ours:
            module.table(options.seed, ours)
if "processors" in options.only:
    processors.table(cases)
if "kernels" in options.only:
    kernels.table(cases, engine)
if "gpu-stand-in" in options.only:
    print("\nThis only shows that the GPU's benchmark runs. There is no GPU behind it, and its times mean nothing.")
    gpu_table.table(Engines(engine, StrictEngine()), sizes=(1000,), on_gpu=False)
