"""The summary of complete rows, and the Gaussian that a summary gives."""

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.batching.status import Status, failing, overflowing
from gaussnode.batching.sums import centred_sums
from gaussnode.beliefs.covariance import checks
from gaussnode.beliefs.covariance.dense import Accepted
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.summary import Summary, recentred
from gaussnode.engines.arrays import any_true, with_batch
from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.gaussian.collinear import SUMMING_MARGIN, combination, lost_in_rounding, sources_of


def summarise(runner: Runner, x: Array, weights: Array | None) -> Summary:
    """Complete rows (B, N, D)."""
    centre, (total, first, second) = centred_sums(runner, x, weights)
    return recentred(runner.device, total, centre, first, second)


def estimate(
    runner: Runner,
    summary: Summary,
    ddof: Array,
    shrinkage: Array,
    floor: Array | None,
    x: Array | None = None,
    weights: Array | None = None,
) -> tuple[Gaussian, Status]:
    """Rows `x` that are in the summary show whether its columns were rounded to float32."""
    engine = runner.device
    reason = "The count of the data is not above `ddof`. Add rows, make the weights count them, or lower `ddof`."
    status = failing(engine, summary.total == 0, "degenerate_data", "There are no rows with any weight. Send some.")
    status += failing(engine, summary.total <= ddof, "degenerate_data", reason)
    matrix = regularised(engine, summary.scatter / (summary.total - ddof)[:, None, None], shrinkage, floor)
    covariance = Accepted(engine, matrix)

    def diagnosis(item: int, column: int) -> str:
        count = float(with_batch(engine, summary.total, covariance.batch)[item])
        return _diagnosis(runner.to_host(matrix[item, ...]), column, count)

    singular = ~covariance.has_inflations_below(1 / (SUMMING_MARGIN * checks.pivot_tolerance(covariance.dimension)))
    if any_true(engine, singular):
        weakest = checks.weakest_pivots(covariance) & singular[:, None]
        status += overflowing(engine, summary.scatter) + failing(engine, weakest, "degenerate_data", diagnosis)
    if x is not None and (lost := lost_in_rounding(runner, x, weights, summary.mean, covariance)) is not None:
        status += failing(engine, lost, "degenerate_data", diagnosis)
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
    return combination(column, sources_of(covariance, column))


def regularised(engine: Engine, matrices: Array, shrinkage: Array, floor: Array | None) -> Array:
    """Each off-diagonal entry times 1 − `shrinkage` (B), and each variance at least `floor` (B, D or 1)."""
    xp = engine.xp
    if floor is None and not any_true(engine, shrinkage > 0):
        return matrices
    variances = matrices if floor is None else xp.maximum(matrices, floor[:, :, None])
    return xp.where(xp.eye(matrices.shape[-1], dtype=xp.bool), variances, (1 - shrinkage[:, None, None]) * matrices)
