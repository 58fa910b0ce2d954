"""Scoring points under a mixture."""

from collections.abc import Collection
from typing import NamedTuple

from gaussnode.errors import Place
from gaussnode.maths.arrays import as_float, refuse_items, with_batch
from gaussnode.maths.engine import Array, Engine, Results
from gaussnode.maths.gaussian.density import all_pairs_width, score_all_pairs
from gaussnode.maths.gaussian.forms import GivenGaussian
from gaussnode.maths.models.student import log_gamma_ratio
from gaussnode.maths.rows import map_rows, read_whole

# Rows with nulls are grouped by pattern within a block, so those blocks are this many times longer.
MISSING_BLOCKS = 16


class Posterior(NamedTuple):
    """What a Normal-Wishart (K) has beside its mean and expected precision."""

    mean_weight: Array
    dof: Array


def score(
    engine: Engine,
    x: Array,
    weights: Array,
    given: GivenGaussian,
    posterior: Posterior | None,
    has_missing: bool,
    outputs: Collection[str],
) -> Results:
    """With a `posterior`, each component predicts a Student t with ν − D + 1 degrees of freedom."""
    xp, (count,), dimension = engine.xp, weights.shape, x.shape[1]
    gaussians = read_whole(engine, given)
    gaussians = gaussians._replace(mean=with_batch(engine, gaussians.mean, count))
    log_weights = xp.log(weights / xp.sum(weights))

    def component_logs(rows: Array) -> Array:
        if posterior is None:
            return score_all_pairs(engine, rows, gaussians, has_missing, ["log_density"])["log_density"]
        scores = score_all_pairs(engine, rows, gaussians, has_missing, ["mahalanobis_squared", "log_normaliser"])
        seen = xp.count_nonzero(~xp.isnan(rows), axis=1) if has_missing else xp.full(1, dimension)
        half_seen, half_dof = 0.5 * as_float(engine, seen)[:, None], 0.5 * (posterior.dof - (dimension - 1))
        # The t's squared distance over its degrees of freedom is the Gaussian's over this.
        widening = posterior.dof * (1 + 1 / posterior.mean_weight)
        constant = log_gamma_ratio(engine, half_dof, half_seen) - half_seen * xp.log(0.5 * widening)
        tail: Array = (half_dof + half_seen) * xp.log1p(scores["mahalanobis_squared"] / widening)
        result: Array = constant - scores["log_normaliser"] - tail
        return result

    def of_block(rows: Array) -> Results:
        logs = component_logs(rows) + log_weights
        highest = xp.max(logs, axis=1)
        hopeless = xp.isinf(highest)
        shares = xp.exp(logs - xp.where(hopeless, 0.0, highest)[:, None])
        totals = xp.sum(shares, axis=1)
        if "responsibilities" in outputs or "component" in outputs:
            reason = "The point is too far from every component to say which is nearest. Ask for log_density alone."
            refuse_items(engine, hopeless, Place("/x", rows.shape[0] > 1), "out_of_range", reason)
        formulas = {
            "log_density": lambda: highest + xp.log(totals),
            "responsibilities": lambda: shares / totals[:, None],
            "component": lambda: xp.argmax(logs, axis=1),
        }
        return {name: formulas[name]() for name in outputs}

    return map_rows(
        engine, of_block, [x], max(count // MISSING_BLOCKS, 1) if has_missing else all_pairs_width(gaussians)
    )
