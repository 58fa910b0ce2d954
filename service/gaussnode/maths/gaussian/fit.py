"""Fitting a Gaussian to rows and summaries."""

from collections.abc import Collection, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from gaussnode.errors import Code, Place, Refusal
from gaussnode.maths import checks
from gaussnode.maths.arrays import any_true, first_true, offenders_among, refuse_items, to_host, with_batch
from gaussnode.maths.definite import Factored
from gaussnode.maths.engine import Array, Engine, Results
from gaussnode.maths.gaussian import em
from gaussnode.maths.gaussian.forms import Form, Gaussian, write
from gaussnode.maths.gaussian.summary import GivenSummary, Summary, ledoit_wolf, merge, regularised, summarise
from gaussnode.maths.rows import batch_length, map_rows
from gaussnode.maths.watch import Watch

# Sums over many rows round more than a matrix that is given, so collinear columns need more room.
SUMMING_MARGIN = 32.0
# Enough to fill the gaps in rows too few for a covariance of their own, when only a summary is wanted.
RESCUE_SHRINKAGE = 0.01
# EM gets fewer cycles when there is a regularised fit to fall back on.
MOST_CYCLES, CYCLES_BEFORE_FALLBACK = 500, 100
# A width at which any engine takes a single item to a block.
ONE_AT_A_TIME = 2**62


class Options(NamedTuple):
    """`ddof` (B), `shrinkage` (B; None is Ledoit-Wolf) and `variance_floor` (B, D or 1)."""

    ddof: Array
    shrinkage: Array | None
    variance_floor: Array | None


def fit(
    engine: Engine,
    x: Array | None,
    weights: Array | None,
    summaries: Sequence[GivenSummary],
    options: Options,
    place: Place,
    has_missing: bool,
    form: Form,
    outputs: Collection[str],
    watch: Watch,
) -> Results:
    """One fit for each item of `x` (B, N, D) and `weights` (B, N). `place` is that of the data."""

    def of_block(rows: Array | None, shares: Array | None, chosen: Options, *given: Summary) -> Results:
        earlier = reduce(partial(merge, engine), given) if given else None
        shrinkage = chosen.shrinkage
        if rows is None:
            assert earlier is not None
            summary = earlier
        elif has_missing:
            try:
                summary, shrinkage = _with_gaps(engine, rows, shares, earlier, chosen, outputs, place, watch)
            except _MustGoAlone:
                return map_rows(engine, of_block, [rows, shares, chosen, *given], ONE_AT_A_TIME)
        else:
            summary = summarise(engine, rows, shares)
            shrinkage = ledoit_wolf(engine, rows, shares, summary) if shrinkage is None else shrinkage
            summary = summary if earlier is None else merge(engine, summary, earlier)
        assert shrinkage is not None
        results = {
            name: value for name, value in (("count", summary.total), ("shrinkage", shrinkage)) if name in outputs
        }
        if "summary" in outputs:
            results |= dict(zip(("summary/count", "summary/mean", "summary/scatter"), summary, strict=True))
        if "gaussian" in outputs:
            results |= write(engine, _estimate(engine, summary, chosen._replace(shrinkage=shrinkage), place), form)
            results |= {"gaussian/fitted/count": summary.total, "gaussian/fitted/ddof": chosen.ddof}
        return results

    if x is None:
        width = summaries[0].summary.scatter.shape[-1] ** 2
    elif not has_missing:
        width = x.shape[2] * max(x.shape[1:])
    else:
        width = x.shape[1] * x.shape[2] ** 2 if em.is_small(*x.shape[1:]) else ONE_AT_A_TIME
    results = map_rows(engine, of_block, [x, weights, options, *summaries], width, arrange=x is None or has_missing)
    if has_missing or any(each.effective_count is not None for each in summaries):
        results |= _effective_counts(engine, x, weights, summaries, results)
    return results


class _MustGoAlone(Exception):
    """Some fit of a batch needs regularising. Only that one may get it, or its neighbours' answers would change."""


def _with_gaps(
    engine: Engine,
    x: Array,
    weights: Array | None,
    earlier: Summary | None,
    options: Options,
    outputs: Collection[str],
    place: Place,
    watch: Watch,
) -> tuple[Summary, Array]:
    """The summary and the shrinkage. If the likelihood has no proper maximum, a regularised fit fills the gaps."""
    xp, (_, shrinkage, floor) = engine.xp, options
    weights = xp.ones((1, x.shape[1])) if weights is None else weights
    filled = em.fill_with_means(engine, x, weights, earlier, place)
    if shrinkage is None:
        shrinkage = ledoit_wolf(engine, filled, weights, summarise(engine, filled, weights))
    rescue = shrinkage if "gaussian" in outputs else xp.maximum(shrinkage, RESCUE_SHRINKAGE)
    run = partial(em.summarise_incomplete, engine, x, filled, weights, earlier, place=place, watch=watch)
    if floor is None and not any_true(engine, rescue > 0):
        return run(lambda matrix: matrix, MOST_CYCLES), shrinkage
    try:
        return run(lambda matrix: matrix, CYCLES_BEFORE_FALLBACK), shrinkage
    except Refusal:
        if batch_length((x, weights, options, earlier)) > 1:
            raise _MustGoAlone from None
    return run(partial(regularised, engine, shrinkage=rescue, floor=floor), MOST_CYCLES), shrinkage


def _effective_counts(
    engine: Engine, x: Array | None, weights: Array | None, summaries: Sequence[GivenSummary], results: Results
) -> Results:
    xp = engine.xp
    effective = xp.zeros(1) if x is None else em.effective_count(engine, x, weights)
    for each in summaries:
        effective = effective + each.weight * (
            each.summary.total if each.effective_count is None else each.effective_count
        )
    # Rows enough for a covariance are enough for a tail, however cautious.
    dimension = (summaries[0].summary.mean if x is None else x).shape[-1]
    counts = {"summary/": effective, "gaussian/fitted/": xp.maximum(effective, dimension + 1.0)}
    return {
        f"{part}effective_count": xp.minimum(count, results[f"{part}count"])
        for part, count in counts.items()
        if f"{part}count" in results
    }


def _estimate(engine: Engine, summary: Summary, options: Options, place: Place) -> Gaussian:
    ddof, shrinkage, floor = options
    assert shrinkage is not None
    refuse_items(engine, summary.total == 0, place, "degenerate_data", "There are no rows with any weight. Send some.")
    reason = "The count of the data is not above `ddof`. Add rows, make the weights count them, or lower `ddof`."
    refuse_items(engine, summary.total <= ddof, place, "degenerate_data", reason)
    checks.refuse_overflow(engine, summary.scatter, place)
    matrix = regularised(engine, summary.scatter / (summary.total - ddof)[:, None, None], shrinkage, floor)
    lower = engine.cholesky(matrix)
    covariance = Factored(engine, lower, matrix=matrix, checked=True)
    singular = ~(SUMMING_MARGIN * checks.pivot_tolerance(covariance.dimension) * covariance.conditioning() < 1)
    if any_true(engine, singular):
        weakest = checks.weakest_pivots(covariance)
        totals = with_batch(engine, summary.total, matrix.shape[0])

        def explain(item: int) -> tuple[Code, str]:
            column = first_true(engine, weakest[item, ...])
            return "degenerate_data", _diagnosis(to_host(engine, matrix[item, ...]), column, float(totals[item]))

        raise Refusal(offenders_among(engine, singular, place, explain))
    return Gaussian(summary.mean, covariance)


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
