"""The CuPy engine beside PyTorch and JAX on the same card, and beside our own CPU engine on one core."""

from functools import partial

import jax
import numpy as np
import torch
from scipy.stats import qmc

from benchmarks import formulas
from benchmarks.libraries import JAX, TORCH, in_both
from benchmarks.timing import heading, milliseconds, require_same, row
from gaussnode.batching.watch import Watch
from gaussnode.operations.catalogue import OPERATIONS
from gaussnode.settings import Limits
from tests.support.calls import copied
from tests.support.graphs import gamma, gaussian, term

SWEEPS = 20
# With so many draws, the peers' plain method is about as accurate as the route's default tolerance.
BOX_DRAWS = 2**13
# The largest cases are past the default limits.
LIMITS = Limits(max_result_numbers=2**27, max_work=1e14)


def _iterated(sweep, data, start, on_gpu):
    """Peers that upload the data once, sweep, and download the state."""

    def run(step, upload, download):
        resident, state = [upload(each) for each in data], [upload(each) for each in start]
        for _ in range(SWEEPS):
            state = step(*resident, *state)
        return [download(each) for each in state]

    device = "cuda" if on_gpu else "cpu"
    return {
        "PyTorch": partial(
            run, partial(sweep, TORCH), lambda each: torch.from_numpy(each).to(device), torch.Tensor.cpu
        ),
        "JAX": partial(run, jax.jit(partial(sweep, JAX)), jax.device_put, jax.device_get),
    }


def _cases(rows, on_gpu):
    """(route, label, request, the answer to compare, peers) for work of about this many rows."""
    random, both = np.random.default_rng(rows), partial(in_both, gpu=on_gpu)

    def gaussians(count, size):
        root = random.normal(size=(count, size, 2 * size))
        return {"mean": random.normal(size=(count, size)), "covariance": root @ root.mT / size}

    x, many = random.normal(size=(rows, 16)), gaussians(32, 16)
    request = {"x": x, "gaussian": many, "pairing": "all"}
    yield "gaussian/log-density", "× 16 against 32", request, "log_density", both(formulas.all_pairs, x, *many.values())
    wide, one = random.normal(size=(rows // 50, 1024)), {name: each[0] for name, each in gaussians(1, 1024).items()}
    yield (
        "gaussian/log-density",
        "/ 50 × 1,024",
        {"x": wide, "gaussian": one},
        "log_density",
        both(formulas.log_density, wide, *one.values()),
    )
    phi1, precision = gaussians(rows, 4).values()
    yield (
        "gaussian/moments",
        "× 4",
        {"gaussian": {"phi1": phi1, "phi2": -precision}},
        "second_moment",
        both(formulas.moments, phi1, -precision),
    )
    values, prior = (
        random.normal(size=10 * rows),
        {"mean": random.normal(size=10 * rows), "variance": np.ones(10 * rows)},
    )
    request = {"x": values, "mean": 0.0, "prior": prior}
    yield (
        "scalar-node/update-log-precision",
        "× 10",
        request,
        None,
        both(formulas.update_log_precision, values, *prior.values()),
    )
    sweeps, centres = {"max_iterations": SWEEPS, "tolerance": 0}, 4 * random.normal(size=(64, 16))
    clustered, start = (
        x + centres[np.arange(rows) % 64],
        (np.full(64, 1 / 64), centres, np.tile(np.eye(16), (64, 1, 1))),
    )
    yield (
        "mixture/fit",
        "× 16, K = 64",
        {"x": clustered, "components": 64, **sweeps},
        None,
        _iterated(formulas.mixture_sweep, [clustered], start, on_gpu),
    )
    y = x.sum(axis=1) + np.exp(0.2 * x[:, 0]) * random.normal(size=rows)
    peers = _iterated(formulas.regression_sweep, [x, y], (np.zeros(16), np.eye(16) / rows), on_gpu)
    yield "regression/fit", "× 16", {"x": x, "y": y, "heavy_tails": False, **sweeps}, None, peers
    low_rank = x[:, :4] @ random.normal(size=(4, 16)) + 0.3 * random.normal(size=x.shape)
    graph = graph_of_components(low_rank, 6) | sweeps | {"restarts": 0}
    peers = _iterated(formulas.components_sweep, [low_rank], (random.normal(size=(16, 6)), np.ones(1)), on_gpu)
    yield "graph/fit", "× 16, PCA", graph, None, peers
    box = {name: each[0] for name, each in gaussians(1, 8).items()} | {"mean": np.zeros(8)}
    upper, uniforms = 2 + random.normal(size=(rows // 200, 8)), qmc.Sobol(8, rng=random).random(BOX_DRAWS).T.copy()
    peers = both(formulas.box_probability, upper, box["covariance"], uniforms)
    yield "gaussian/probability", "/ 200 × 8", {"gaussian": box, "upper": upper}, "probability", peers


def graph_of_components(y, size):
    nodes = {"x": gaussian("row", "factor"), "w": gaussian("column", "factor"), "tau": gamma()}
    nodes["y"] = gaussian("row column", None, [term("w", "x", sum_over="factor")], "tau")
    return {"plates": {"row": len(y), "column": y.shape[1], "factor": size}, "nodes": nodes, "data": {"y": y}}


def table(engines, sizes=(1000, 30_000, 1_000_000), on_gpu=True):
    """The smaller sizes show where the engines cross, which is what `auto` must follow."""
    block = np.ones(2**24)
    bus = 2 * block.nbytes / milliseconds(lambda: engines.gpu.download(engines.gpu.upload([block])))
    print(f"\nA round trip of host arrays moves {bus / 1e6:.1f} GB/s.")
    columns = ("GPU", "CPU", "PyTorch", "JAX", "× best peer", "× CPU", "share of bus rate", "auto over best", "work")
    heading("On the GPU, transfers included (ms)", "Route", "Rows", *columns)
    for rows in sizes:
        for route, label, request, answer, peers in _cases(rows, on_gpu):
            operation = OPERATIONS[route]
            job = operation.plan(copied(request), LIMITS)
            run, moved = partial(operation.run, job, watch=Watch()), job.estimate.inputs + job.estimate.results
            for name, peer in peers.items() if answer else ():
                require_same(run(engines.gpu)[answer], peer(), name, 1e-2 if answer == "probability" else 1e-6)
            gpu, cpu, *theirs = map(
                milliseconds, (partial(run, engines.gpu), partial(run, engines.cpu), *peers.values())
            )
            auto = (
                gpu if engines.choose("auto", job.estimate.work, moved, job.estimate.launches) is engines.gpu else cpu
            )
            ratios = (min(theirs) / gpu, cpu / gpu, f"{8 * moved / bus / gpu:.0%}", auto / min(gpu, cpu))
            row(route, f"{rows:,} {label}", gpu, cpu, *theirs, *ratios, f"{job.estimate.work:.1e}")
