"""Shrinking correlations toward zero, and choosing how far."""

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.sums import sum_over_rows
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.shrunk import compounded, mean_distance
from gaussnode.beliefs.summary import Summary
from gaussnode.engines.arrays import share_of
from gaussnode.engines.protocol import Array, Engine

# The shrinkages that are tried are even in their log-odds, from 1e-6 to 0.998.
LOG_ODDS = [step / 4 for step in range(-55, 26)]


def _correlations(engine: Engine, scatter: Array) -> Array:
    """A column that does not vary has only zeros."""
    xp, diagonal = engine.xp, engine.diagonal(scatter)
    scales = xp.where(diagonal > 0, 1 / xp.sqrt(diagonal), 0.0)
    result: Array = scatter * scales[:, :, None] * scales[:, None, :]
    return result


def _off_diagonal_sum(engine: Engine, matrices: Array) -> Array:
    xp = engine.xp
    return xp.sum(xp.where(xp.eye(matrices.shape[-1], dtype=xp.bool), 0.0, matrices), axis=(1, 2))


def gap_shrinkage(engine: Engine, shrinkage: Array, seen: Array) -> Array:
    """How far a summary's correlations are shrunk when its gaps are filled from a shrunk covariance.

    It is the fixed point at which the share `seen` of the summary is data, and the rest is the shrunk estimate.
    """
    return share_of(engine, shrinkage * (1 - seen), compounded(shrinkage, seen))


def share_decided(engine: Engine, scatter: Array, shrinkage: Array, already: Array) -> Array:
    """The data's share of the shrunk variance, averaged over directions: ridge's degrees of freedom over D."""
    xp, diagonal = engine.xp, engine.xp.eye(scatter.shape[-1], dtype=engine.xp.bool)
    shrunk = Dense(engine, xp.where(diagonal, 1.0, (1 - shrinkage[:, None, None]) * _correlations(engine, scatter)))
    return xp.clip(1 - compounded(shrinkage, already) * xp.mean(shrunk.inverse_diagonal(), axis=-1), 0.0, 1.0)


def typical_correlation(engine: Engine, scatter: Array, rows: Array, already: Array) -> Array:
    """The root mean square of the true correlations, of which a summary's are a noisy estimate, `already` shrunk."""
    xp, dimension = engine.xp, scatter.shape[-1]
    squares = _off_diagonal_sum(engine, _correlations(engine, scatter) ** 2) / max(dimension * (dimension - 1), 1)
    squares = xp.minimum(share_of(engine, squares, (1 - already) ** 2), 1.0)
    return xp.sqrt(xp.clip(squares - (1 - squares) / xp.maximum(rows - 2, 1.0), 0.0, 1.0))


def best_for_new_rows(engine: Engine, scatter: Array, rows: Array, already: Array) -> Array:
    """The shrinkage in all (B) that gives new rows the highest expected log-density, for sums `already` shrunk."""
    xp, dimension = engine.xp, scatter.shape[-1]
    correlations = _correlations(engine, scatter)
    values = engine.eigh(xp.where(xp.isfinite(correlations), correlations, 0.0))[0]
    values = xp.maximum(values - already[:, None], 0.0)
    values = (dimension * share_of(engine, values, xp.sum(values, axis=-1, keepdims=True)))[:, None, :]
    amounts = 1 / (1 + xp.exp(-xp.asarray(LOG_ODDS)))
    shrunk = values + amounts[:, None] * (1 - values)
    seen, rows = xp.full(1, float(dimension)), xp.maximum(rows, 3.0)[:, None]
    distances = mean_distance(engine, xp.sum(values / shrunk, axis=-1), seen, rows, amounts)
    return xp.take(amounts, xp.argmin(xp.sum(xp.log(shrunk), axis=-1) + distances, axis=-1))


def ledoit_wolf(runner: Runner, x: Array, weights: Array | None, summary: Summary) -> Array:
    """Ledoit and Wolf's shrinkage of the correlations R toward I: min(1, b²/|R − I|²).

    b² = (⟨|z|⁴⟩ − |R|²)/n over the standardised rows z is the sampling variance of R.
    """
    engine, xp, (total, mean, scatter) = runner.device, runner.device.xp, summary
    variances = share_of(engine, engine.diagonal(scatter), total[:, None])
    scales = xp.where(variances > 0, 1 / xp.sqrt(variances), 0.0)

    def fourth_moment(rows: Array, shares: Array | None) -> Results:
        standard = (rows - mean[:, None, :]) * scales[:, None, :]
        norms = engine.dot(standard, standard)
        if shares is not None:
            norms = xp.where(shares > 0, norms * xp.sqrt(shares), 0.0)
        return {"sum": engine.dot(norms, norms)}

    squares = _correlations(engine, scatter) ** 2
    fourth = share_of(engine, sum_over_rows(runner, fourth_moment, x, weights, mean.size)["sum"], total)
    noise = share_of(engine, fourth - xp.sum(squares, axis=(1, 2)), total)
    return xp.clip(share_of(engine, noise, _off_diagonal_sum(engine, squares)), 0.0, 1.0)
