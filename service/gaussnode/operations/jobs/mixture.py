"""Fitting a mixture, and scoring under one."""

from collections.abc import Collection
from typing import Any, NamedTuple

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.status import require
from gaussnode.engines.arrays import count_true, with_batch
from gaussnode.engines.protocol import Array
from gaussnode.errors import Place
from gaussnode.models.mixture import fit as model
from gaussnode.models.mixture.background import Background
from gaussnode.models.mixture.prior import Prior
from gaussnode.models.mixture.score import FARTHEST, Posterior, log_tails, mixed
from gaussnode.operations.jobs.inputs import GivenGaussian, GivenWishart
from gaussnode.operations.jobs.scores import all_pairs_width, score_all_pairs

# Rows with nulls are grouped by pattern within a block, so those blocks are this many times longer.
MISSING_BLOCKS = 16


class GivenPrior(NamedTuple):
    concentration: float
    mean: Array
    mean_weight: Array
    wishart: GivenWishart


def fit(runner: Runner, x: Array, weights: Array | None, size: int, given: GivenPrior | None, *options: Any) -> Results:
    return model.fit(runner, x, weights, size, given and Prior(*given[:3], given.wishart.read(runner.device)), *options)


def score(
    runner: Runner,
    x: Array,
    place: Place,
    weights: Array,
    given: GivenGaussian,
    posterior: Posterior | None,
    background: Background | None,
    has_missing: bool,
    outputs: Collection[str],
) -> Results:
    engine, xp, (count,), dimension = runner.device, runner.device.xp, weights.shape, x.shape[1]
    gaussians = runner.read_whole(given)
    gaussians = gaussians._replace(mean=with_batch(engine, gaussians.mean, count))
    log_weights = xp.log(weights / xp.sum(weights))
    student = posterior and posterior.predictive(dimension)

    def of_block(rows: Array) -> Results:
        wanted = ["mahalanobis_squared", "log_volume"]
        distances, log_volumes = map(score_all_pairs(runner, rows, gaussians, has_missing, wanted).__getitem__, wanted)
        seen = count_true(engine, ~xp.isnan(rows)) if has_missing else xp.full(1, float(dimension))

        def weighted(at: Array) -> Array:
            own: Array = student.log_density(engine, seen, at, log_volumes) if student else -log_volumes - 0.5 * at
            result: Array = log_weights + own
            return result

        logs = weighted(distances)
        log_density, shares, totals, status = mixed(engine, logs)
        if "responsibilities" in outputs or "component" in outputs:
            require(engine, status, place)
        if background and "log_density" in outputs:
            stray = xp.log(background.weight) + background.log_density(engine, rows, has_missing)
            log_density = mixed(engine, xp.stack([xp.log1p(-background.weight) + log_density, stray]).mT)[0]
        results = {"log_density": log_density}
        if "log_tail_probability" in outputs:
            # Each component's tail, weighted by its responsibility.
            logs_within = weighted(within := xp.minimum(distances, FARTHEST))
            logs_within = logs_within - mixed(engine, logs_within)[0][:, None]
            tail = mixed(engine, logs_within + log_tails(engine, seen, within, student))[0]
            results["log_tail_probability"] = xp.minimum(tail, 0.0)
        results |= {"component": xp.argmax(logs, axis=1)} if "component" in outputs else {}
        results |= {"responsibilities": shares / totals[:, None]} if "responsibilities" in outputs else {}
        return {name: results[name] for name in outputs}

    width = max(count // MISSING_BLOCKS, 1) if has_missing else all_pairs_width(engine, gaussians)
    return runner.map(of_block, [x], width)
