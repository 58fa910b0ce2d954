"""The summary of complete rows, and the Gaussian that a summary gives."""

import numpy as np

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.status import Status, failing, overflowing
from gaussnode.batching.sums import centred_sums, sum_over_rows
from gaussnode.beliefs.covariance import checks
from gaussnode.beliefs.covariance.dense import Accepted
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.summary import Summary, recentred
from gaussnode.engines.arrays import any_true, share_of, with_batch
from gaussnode.engines.protocol import Array, Engine

# Sums over many rows round more than a matrix that is given, so collinear columns need more room.
SUMMING_MARGIN = 32.0


def summarise(runner: Runner, x: Array, weights: Array | None) -> Summary:
    """Complete rows (B, N, D)."""
    centre, (total, first, second) = centred_sums(runner, x, weights)
    return recentred(runner.device, total, centre, first, second)


def estimate(
    runner: Runner, summary: Summary, ddof: Array, shrinkage: Array, floor: Array | None
) -> tuple[Gaussian, Status]:
    engine = runner.device
    reason = "The count of the data is not above `ddof`. Add rows, make the weights count them, or lower `ddof`."
    status = failing(engine, summary.total == 0, "degenerate_data", "There are no rows with any weight. Send some.")
    status += failing(engine, summary.total <= ddof, "degenerate_data", reason)
    matrix = regularised(engine, summary.scatter / (summary.total - ddof)[:, None, None], shrinkage, floor)
    covariance = Accepted(engine, matrix)

    def diagnosis(item: int, column: int) -> str:
        count = float(with_batch(engine, summary.total, covariance.batch)[item])
        return _diagnosis(runner.to_host(matrix[item, ...]), column, count)

    singular = ~(SUMMING_MARGIN * checks.pivot_tolerance(covariance.dimension) * covariance.largest_inflation() < 1)
    if any_true(engine, singular):
        weakest = checks.weakest_pivots(covariance) & singular[:, None]
        status += overflowing(engine, summary.scatter) + failing(engine, weakest, "degenerate_data", diagnosis)
    return Gaussian(summary.mean, covariance), status


def _diagnosis(covariance: Array, column: int, count: float) -> str:
    """Why the factorisation of this host matrix broke down at `column`."""
    scales = np.sqrt(covariance.diagonal())
    if constant := np.flatnonzero(scales == 0).tolist():
        return f"Columns {constant[:20]} do not vary. Drop them, or set `variance_floor`."
    if count <= len(scales) and column + 1 >= count:
        return (
            f"{count:g} rows cannot fix the covariance of {len(scales)} columns: it is singular from column "
            f"{column}. Add rows, or set `shrinkage`."
        )
    correlation = covariance / scales[:, None] / scales
    coefficients = np.linalg.solve(correlation[:column, :column], correlation[:column, column])
    sources = np.flatnonzero(np.abs(coefficients) > 1e-6).tolist()
    return f"Column {column} is a linear combination of columns {sources[:20]}. Drop one, or set `shrinkage`."


def regularised(engine: Engine, matrices: Array, shrinkage: Array, floor: Array | None) -> Array:
    """Each off-diagonal entry times 1 − `shrinkage` (B), and each variance at least `floor` (B, D or 1)."""
    xp = engine.xp
    if floor is None and not any_true(engine, shrinkage > 0):
        return matrices
    variances = matrices if floor is None else xp.maximum(matrices, floor[:, :, None])
    return xp.where(xp.eye(matrices.shape[-1], dtype=xp.bool), variances, (1 - shrinkage[:, None, None]) * matrices)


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

    squares = share_of(engine, scatter * scales[:, :, None] * scales[:, None, :], total[:, None, None]) ** 2
    off_diagonal = xp.sum(xp.where(xp.eye(x.shape[-1], dtype=xp.bool), 0.0, squares), axis=(1, 2))
    fourth = share_of(engine, sum_over_rows(runner, fourth_moment, x, weights, mean.size)["sum"], total)
    noise = share_of(engine, fourth - xp.sum(squares, axis=(1, 2)), total)
    return xp.clip(share_of(engine, noise, off_diagonal), 0.0, 1.0)
