"""Fitting what is normal, and scoring rows against it."""

from collections.abc import Collection

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import take_items
from gaussnode.beliefs.density import Score
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.engines.arrays import any_true, count_true, with_batch
from gaussnode.engines.protocol import Array
from gaussnode.models.anomaly import fit as anomaly
from gaussnode.models.anomaly import tail
from gaussnode.models.anomaly.screening import Scales
from gaussnode.models.loop import Schedule
from gaussnode.operations.jobs.inputs import GivenGaussian
from gaussnode.operations.jobs.results import written
from gaussnode.operations.jobs.scores import score_all_pairs

# The log of the tail for a constant column that has moved: below the log of any positive double.
NEVER_SEEN = -750.0
# Rows with nulls are grouped by pattern within a block, so those blocks are this many times longer.
MISSING_BLOCKS = 8


def fit(runner: Runner, x: Array, seed: int, schedule: Schedule) -> Results:
    model, outliers, outcome = anomaly.fit(runner, x, seed, schedule)
    results = {"model/centre": model.scales.centre, "model/scale": model.scales.scale, "model/weights": model.weights}
    results |= written(runner.device, model.components, "covariance", "model/components")
    results |= {"model/dof": model.dof[0, ...]}
    results |= {"model/tail/scores": model.tail.scores, "model/tail/log_probabilities": model.tail.log_probabilities}
    results |= {"model/tail/scale": model.tail.scale[0, ...], "model/tail/shape": model.tail.shape[0, ...]}
    return results | {"outlier": outliers} | outcome.single(runner.device)


def score(
    runner: Runner,
    x: Array,
    has_missing: bool,
    scales: Scales,
    weights: Array,
    given: GivenGaussian,
    dof: Array,
    calibration: tail.Tail,
    log_rate: float,
    outputs: Collection[str],
) -> Results:
    engine, xp, components = runner.device, runner.device.xp, runner.read_whole(given)
    components = components._replace(mean=with_batch(engine, components.mean, weights.shape[0]))
    varying, unknown = scales.scale > 0, xp.isnan(scales.scale)
    handicaps = tail.handicaps(engine, weights, components.covariance.half_log_det(), count_true(engine, varying), dof)
    per_column = ["z_scores"] * ("z_scores" in outputs or "worst" in outputs) + ["imputed"] * ("imputed" in outputs)

    each = [take_items(engine, components, xp.full(1, number)) for number in range(weights.shape[0])]

    def under(component: Gaussian, z: Array) -> Results:
        if has_missing and per_column:
            scores = score_all_pairs(runner, z, component, True, per_column)
            return {name: value[:, 0, :] for name, value in scores.items()}
        return {name: getattr(Score(engine, z, component), name)() for name in per_column}

    def distances_of(z: Array) -> Array:
        if has_missing:
            return score_all_pairs(runner, z, components, True, ["mahalanobis_squared"])["mahalanobis_squared"]
        return xp.stack([Score(engine, z, component).mahalanobis_squared() for component in each]).mT

    def under_nearest(z: Array, scores: Array) -> Results:
        if len(each) == 1 or not per_column:
            return under(each[0], z)
        results, nearest = {name: xp.empty(z.shape) for name in per_column}, xp.argmin(scores, axis=1)
        for number, component in enumerate(each):
            if any_true(engine, own := nearest == number):
                for name, value in under(component, z[own]).items():
                    results[name][own] = value
        return results

    def of_block(rows: Array) -> Results:
        z, missing = scales.standardised(engine, rows), xp.isnan(rows)
        seen = count_true(engine, ~missing & varying if has_missing else varying[None, :])
        scores = tail.component_scores(engine, distances_of(z), seen, dof, handicaps)
        results = {"score": xp.min(scores, axis=1)} | under_nearest(z, scores)
        log_tail = calibration.at(engine, results["score"])
        if any_true(engine, ~varying):
            log_tail = xp.where(xp.any(~varying & (z != 0), axis=1), xp.minimum(log_tail, NEVER_SEEN), log_tail)
        results |= {"log_tail_probability": log_tail, "outlier": log_tail < log_rate}
        if "z_scores" in results:
            sizes = xp.abs(results["z_scores"])
            if has_missing or any_true(engine, unknown):
                absent = missing | unknown
                sizes, results["z_scores"] = (
                    xp.where(absent, -1.0, sizes),
                    xp.where(absent, xp.nan, results["z_scores"]),
                )
            results["worst"] = xp.argmax(sizes, axis=1)
        if "imputed" in results:
            results["imputed"] = xp.where(missing, scales.centre + scales.scale * results["imputed"], rows)
        return {name: results[name] for name in outputs}

    width = 2 * (x.shape[1] + weights.shape[0])
    return runner.map(of_block, [x], 1 + width // MISSING_BLOCKS if has_missing else width, arrange=not has_missing)
