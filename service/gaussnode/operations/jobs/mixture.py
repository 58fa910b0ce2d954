"""Fitting a mixture, and scoring under one."""

from collections.abc import Collection
from typing import Any, NamedTuple

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.status import require
from gaussnode.beliefs.density import Score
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

    def read_to_host(self, runner: Runner) -> Prior:
        dof, scale = self.wishart.read(runner.device)
        arrays = runner.device.download([self.mean, self.mean_weight, dof, scale.matrix(), scale.cholesky()])
        mean, mean_weight, dof, matrix, lower = (each.copy()[0] for each in arrays)
        return Prior(self.concentration, mean, float(mean_weight), float(dof), matrix, lower / dof**0.5)


def fit(runner: Runner, x: Array, weights: Array | None, size: int, given: GivenPrior | None, *options: Any) -> Results:
    return model.fit(runner, x, weights, size, given and given.read_to_host(runner), *options)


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
        if has_missing:
            scores = score_all_pairs(runner, rows, gaussians, True, ["mahalanobis_squared", "log_volume"])
            distances, log_volumes = scores["mahalanobis_squared"], scores["log_volume"]
            seen = count_true(engine, ~xp.isnan(rows))
        else:
            whole = Score(engine, rows[:, None, :], gaussians)
            distances, log_volumes, seen = whole.mahalanobis_squared(), whole.log_volume(), xp.full(1, float(dimension))

        def weighted(at: Array) -> Array:
            volumes: Array = log_volumes - log_weights
            return student.log_density(engine, seen, at, volumes) if student else -0.5 * at - volumes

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
