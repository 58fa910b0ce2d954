"""Finding columns that others determine, when float32 rounding or nulls hide it. Only suspect fits come to the host."""

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.beliefs.covariance import checks
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.summary import Summary, merge
from gaussnode.engines.arrays import all_true
from gaussnode.engines.linear import diagonal_matrix
from gaussnode.engines.protocol import Array, Namespace

# Sums over many rows round more than a matrix that is given, so collinear columns need more room.
SUMMING_MARGIN = 32.0
# The most variance that rounding to float32 adds, as a share of the mean square: a step is at most 2⁻²³ of a value.
FLOAT32_VARIANCE = 2.0**-46 / 12
# Multiples of that to allow: for values rounded once, and for sums or shares that were worked out in float32.
STORAGE, ARITHMETIC = 4, 64
# A float32 holds every integer up to the first, and any decimal with as many digits as the second.
FLOAT32_INTEGERS, FLOAT32_DIGITS = 2**24, 6
# A value of other origin passes for a float32 less than half of the time, so this many settle it.
SAMPLE_ROWS = 64
# A relation counts if it holds in this many rows more than it has columns. Even coin flips do that once in 1,000.
SPARE_ROWS = 10
# So many of the best-predicted columns are searched for a relation.
SUSPECTS = 8


def _rounding_variances(xp: Namespace, mean: Array, variances: Array) -> Array:
    """What rounding to float32 could leave of the variance of a column that others determine."""
    rounding = FLOAT32_VARIANCE * (mean * mean + variances)
    # A column of which the others leave a fiftieth is not determined by them, however coarse its steps.
    once = xp.minimum(STORAGE * rounding, variances / 50)
    # The error of arithmetic is told from real noise only where it is under a thousandth of an sd.
    return xp.maximum(once, xp.minimum(ARITHMETIC * rounding, 1e-6 * variances))


def _were_float32(rows: Array) -> Array:
    """Marks the columns of host rows that have been rounded to float32, and perhaps printed as such."""
    sample = np.nan_to_num(rows[:: max(len(rows) // SAMPLE_ROWS, 1)])
    single = sample.astype(np.float32)
    held = (single == sample).all(axis=0)
    # Round numbers, such as counts and halves, leave the last bit unused.
    rounded = held & (single.view(np.uint32) & 1).any(axis=0)
    for column in np.flatnonzero(~held):
        values = sample[:, column].tolist()
        shortest = (float(str(each)) for each in single[:, column])
        nine_digits = (float(f"{each:.9g}") for each in single[:, column].tolist())
        if any(all(a == b for a, b in zip(values, each, strict=True)) for each in (shortest, nine_digits)):
            rounded[column] = any(float(f"{each:.{FLOAT32_DIGITS}g}") != each for each in values)
    whole = ((sample == np.rint(sample)) & (np.abs(sample) <= FLOAT32_INTEGERS)).all(axis=0)
    # Large whole numbers are exact, unless they are in a table that is float32 elsewhere.
    result: Array = rounded & (rounded & ~whole).any()
    return result


def _rows_of(runner: Runner, x: Array, weights: Array | None, item: int) -> Array:
    """The rows of one fit that have any weight, on the host."""
    rows = runner.to_host(x[item % x.shape[0], ...])
    return rows if weights is None else rows[runner.to_host(weights[item % weights.shape[0], ...]) > 0]


def lost_in_rounding(runner: Runner, x: Array, weights: Array | None, mean: Array, covariance: Dense) -> Array | None:
    """Marks (B, D) the columns that earlier ones determine, to within the float32 rounding that the rows show."""
    engine, xp = runner.device, runner.device.xp
    variances, most = covariance.diagonal(), 1 / (ARITHMETIC * FLOAT32_VARIANCE)
    squares = mean * mean + variances
    # A direction with less variance than its rounding brings these sums to 1. The first is a quick bound.
    if all_true(engine, covariance.inverse_diagonal_passes(lambda each: engine.dot(squares, each) < most)):
        return None
    slack = _rounding_variances(xp, mean, variances)
    suspect = engine.dot(slack, covariance.inverse_diagonal()) >= 1
    rounded = np.zeros(slack.shape, bool)
    for item in np.flatnonzero(runner.to_host(suspect)).tolist():
        runner.watch.checkpoint()
        rounded[item] = _were_float32(_rows_of(runner, x, weights, item))
    if not rounded.any():
        return None
    slack = xp.where(runner.to_device(rounded), slack, 0.0)
    return ~(Dense(engine, covariance.matrix() - diagonal_matrix(engine, slack)).unexplained() > 0)


def sources_of(covariance: Array, column: int) -> Array:
    """The earlier columns that determine `column` of a host matrix: each at least halves its variance."""
    scales = np.sqrt(covariance.diagonal())
    correlation = covariance / scales[:, None] / scales
    inverse = np.linalg.inv(correlation[:column, :column])
    coefficients = np.linalg.solve(correlation[:column, :column], correlation[:column, column])
    left = 1 - coefficients @ correlation[:column, column]
    needed = (np.abs(coefficients) > 1e-6) & (coefficients**2 > left * inverse.diagonal())
    return np.flatnonzero(needed if needed.any() else np.abs(coefficients) > 1e-6)


def combination(column: int, sources: Array) -> str:
    return f"Column {column} is a linear combination of columns {sources[:20].tolist()}. Drop one, or set `shrinkage`."


def relation_among_gaps(runner: Runner, x: Array, weights: Array, earlier: Summary | None, near: Dense) -> Array | None:
    """Columns of one fit that are collinear in every row that has them all, and in more rows than chance explains.

    Any k columns are collinear in k rows, so EM can collapse with no such relation. A fit that is `near` to the exact
    one says where to look: at a well-predicted column, and the columns that do most to predict it.
    """
    engine, rows = runner.device, _rows_of(runner, x, weights, 0)
    seen, rounded, spare = ~np.isnan(rows), _were_float32(rows), max(min(SPARE_ROWS, len(rows) // 4), 1)

    def relation_in(columns: Array) -> Array | None:
        whole = rows[np.ix_(seen[:, columns].all(axis=1), columns)]
        if len(whole) < len(columns) + spare:
            return None
        centred = whole - whole[0]
        centred -= (shift := centred.mean(axis=0))
        parts = np.array(len(whole), float), whole[0] + shift, centred.T @ centred
        summary = Summary(*engine.upload([each[None] for each in parts]))
        if earlier:
            (total, mean, scatter), cells = engine.download(list(earlier)), np.ix_(columns, columns)
            summary = merge(
                engine, summary, Summary(*engine.upload([total, mean[:, columns], scatter[0][cells][None]]))
            )
        total, mean, scatter = (each[0] for each in engine.download(list(summary)))
        if not (varying := scatter.diagonal() > 0).all():
            return relation_in(columns[varying]) if varying.sum() > 1 else None
        variances = scatter.diagonal() / total
        slack = SUMMING_MARGIN * checks.pivot_tolerance(len(columns)) * variances
        slack += rounded[columns] * _rounding_variances(np, mean, variances)
        pivots = runner.to_host(Dense(engine, runner.to_device((scatter / total - np.diag(slack))[None])).unexplained())
        if (pivots > 0).all():
            return None
        last = int(np.argmin(pivots[0] > 0))
        involved = columns[[*sources_of(scatter, last), last]]
        # Fewer columns are seen together in more rows, in which the relation must hold too.
        return columns if len(involved) == len(columns) else relation_in(involved)

    scales, precision = engine.download([near.scales()[0, ...], near.inverse_matrix()[0, ...]])
    pulls = np.abs(precision * scales[:, None] * scales)
    sizes = sorted({min(2**power, len(scales)) for power in range(1, len(scales).bit_length() + 1)})
    for suspect in np.argsort(-pulls.diagonal())[:SUSPECTS]:
        runner.watch.checkpoint()
        order = np.argsort(-pulls[suspect])
        together = np.logical_and.accumulate(seen[:, order], axis=1).sum(axis=0)
        most = int(np.sum(together >= np.arange(1, len(order) + 1) + spare))
        for size in sorted({min(each, most) for each in sizes} - {0, 1}):
            if (found := relation_in(np.sort(order[:size]))) is not None:
                return found
    return None
