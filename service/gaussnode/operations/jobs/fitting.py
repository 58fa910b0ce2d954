"""Fitting a Gaussian to rows and summaries."""

from collections.abc import Collection, Sequence
from functools import partial, reduce
from typing import NamedTuple

from gaussnode.batching.blocks import Results, Runner
from gaussnode.beliefs.forms import Form
from gaussnode.beliefs.shrunk import DIAGONAL_SHRINKAGE, compounded
from gaussnode.beliefs.summary import Summary, merge
from gaussnode.engines.arrays import any_true, share_of
from gaussnode.engines.protocol import Array, Engine
from gaussnode.errors import Place
from gaussnode.models.gaussian import em, incomplete
from gaussnode.models.gaussian.estimate import estimate, summarise
from gaussnode.models.gaussian.shrinkage import best_for_new_rows, ledoit_wolf, typical_correlation
from gaussnode.operations.jobs.inputs import GivenSummary, accepted
from gaussnode.operations.jobs.results import selected, written

# A width at which any engine takes a single item to a block.
ONE_AT_A_TIME = 2**62
_LEFT_OUT_IF_ZERO = (
    "gaussian/fitted/shrinkage",
    "gaussian/fitted/gap_shrinkage",
    "gaussian/fitted/correlation",
    "summary/gap_shrinkage",
)


class Options(NamedTuple):
    """`ddof` (B), `shrinkage` (B; None is Ledoit-Wolf) and `variance_floor` (B, D or 1)."""

    ddof: Array
    shrinkage: Array | None
    variance_floor: Array | None
    may_shrink: bool = False
    """Whether a fit that nulls leave unsound is to choose a shrinkage of its own."""


class _Gaps(NamedTuple):
    """What nulls did to a summary (B): what its rows are worth, and its count times its `gap_shrinkage`."""

    worth: Array
    shrunk_count: Array


def fit(
    runner: Runner,
    x: Array | None,
    weights: Array | None,
    summaries: Sequence[GivenSummary],
    options: Options,
    place: Place,
    has_missing: bool,
    form: Form,
    outputs: Collection[str],
) -> Results:
    """One fit for each item of `x` (B, N, D) and `weights` (B, N). `place` is that of the data."""
    engine, xp, wants_gaussian = runner.device, runner.device.xp, "gaussian" in outputs
    had_nulls = has_missing or any(
        each.effective_count is not None or each.gap_shrinkage is not None for each in summaries
    )
    can_be_shrunk = had_nulls or not options.may_shrink

    def with_gaps(rows: Array, shares: Array | None, earlier: Summary | None, chosen: Options) -> incomplete.Completed:
        shares, shrinkage = xp.ones((1, rows.shape[1])) if shares is None else shares, chosen.shrinkage
        filled = accepted(engine, incomplete.fill_with_means(engine, rows, shares, earlier), place)
        if shrinkage is None:
            shrinkage = ledoit_wolf(runner, filled, shares, summarise(runner, filled, shares))
        summary_alone = {"gaussian", "shrinkage"}.isdisjoint(outputs)
        asked = incomplete.Asked(shrinkage, chosen.variance_floor, chosen.may_shrink, summary_alone)
        return accepted(engine, incomplete.summarise_incomplete(runner, rows, filled, shares, earlier, asked), place)

    def of_block(
        rows: Array | None, shares: Array | None, chosen: Options, gaps: _Gaps | None, *given: Summary
    ) -> Results:
        summary, shrinkage = reduce(partial(merge, engine), given) if given else None, chosen.shrinkage
        filled = from_gaps = xp.zeros(1)
        if rows is not None and has_missing:
            summary, shrinkage, filled = with_gaps(rows, shares, summary, chosen)
        elif rows is not None:
            of_rows = summarise(runner, rows, shares)
            shrinkage = ledoit_wolf(runner, rows, shares, of_rows) if shrinkage is None else shrinkage
            summary = of_rows if summary is None else merge(engine, of_rows, summary)
        assert summary is not None
        assert shrinkage is not None
        worth, notes = summary.total, Results()
        if gaps:
            worth, from_gaps = _after_gaps(engine, rows, shares, filled, gaps, summary)
            notes = {"summary/effective_count": worth, "summary/gap_shrinkage": from_gaps}
            if chosen.may_shrink:
                shrinkage = _for_thin_summaries(engine, summary, worth, from_gaps, shrinkage)
        names = ("count", "shrinkage", "summary/count", "summary/mean", "summary/scatter")
        results = dict(zip(names, (summary.total, shrinkage, *summary), strict=True)) | notes
        if wants_gaussian:
            regularisers = shrinkage, chosen.variance_floor
            gaussian = accepted(engine, estimate(runner, summary, chosen.ddof, *regularisers, rows, shares), place)
            results |= written(engine, gaussian, form)
            fitted = {"count": summary.total, "ddof": chosen.ddof}
            if can_be_shrunk:
                fitted |= _for_the_tail(engine, summary, shrinkage, worth if gaps else None, from_gaps)
            results |= {f"gaussian/fitted/{name}": value for name, value in fitted.items()}
        return selected(results, outputs)

    if x is None:
        width = summaries[0].summary.scatter.shape[-1] ** 2
    elif not has_missing:
        width = x.shape[2] * max(x.shape[1:])
    else:
        width = x.shape[1] * x.shape[2] ** 2 if em.is_small(*x.shape[1:]) else ONE_AT_A_TIME
    inputs = [x, weights, options, _gaps_in(engine, summaries) if had_nulls else None, *summaries]
    results = runner.map(of_block, inputs, width, arrange=x is None or has_missing)
    for path in _LEFT_OUT_IF_ZERO if can_be_shrunk else ():
        if path in results and results[path].size and not any_true(engine, results[path] > 0):
            del results[path]
    return results


def _gaps_in(engine: Engine, summaries: Sequence[GivenSummary]) -> _Gaps:
    worth = shrunk_count = engine.xp.zeros(1)
    for each in summaries:
        worth = worth + each.weight * (each.summary.total if each.effective_count is None else each.effective_count)
        if each.gap_shrinkage is not None:
            shrunk_count = shrunk_count + each.weight * each.summary.total * each.gap_shrinkage
    return _Gaps(worth, shrunk_count)


def _after_gaps(
    engine: Engine, x: Array | None, weights: Array | None, filled: Array, earlier: _Gaps, summary: Summary
) -> tuple[Array, Array]:
    """The effective count and the gap shrinkage of the rows and the earlier summaries together."""
    total = summary.total
    worth, from_gaps = earlier.worth, share_of(engine, earlier.shrunk_count, total)
    if x is not None:
        own = incomplete.worth_of(engine, x, weights, summary.scatter, total, filled)
        worth, from_gaps = worth + own.rows, compounded(own.shrinkage, from_gaps)
    return engine.xp.minimum(worth, total), engine.xp.clip(from_gaps, 0.0, 1.0)


def _for_thin_summaries(engine: Engine, summary: Summary, worth: Array, from_gaps: Array, shrinkage: Array) -> Array:
    """Summaries whose gaps needed shrinkage, and that are still few rows together, get it as their rows would have."""
    xp = engine.xp
    # Twice the rows, since those that were filled under shrinkage count for more.
    thin = (shrinkage == 0) & (from_gaps > 0) & (worth < 2 * incomplete.SOUND_ROWS * summary.mean.shape[-1])
    if not any_true(engine, thin):
        return shrinkage
    in_all = best_for_new_rows(engine, summary.scatter, worth, from_gaps)
    return xp.where(thin, share_of(engine, xp.maximum(in_all - from_gaps, 0.0), 1 - from_gaps), shrinkage)


def _for_the_tail(engine: Engine, summary: Summary, shrinkage: Array, worth: Array | None, from_gaps: Array) -> Results:
    """The fields of `fitted` beyond the count and `ddof`."""
    xp, in_all, fields = engine.xp, compounded(shrinkage, from_gaps), Results()
    if worth is not None:
        # No scatter has a higher rank than its rows give it.
        fields["effective_count"] = xp.minimum(xp.maximum(worth, summary.mean.shape[-1] + 1.0), summary.total)
    correlation = xp.zeros(1)
    if any_true(engine, diagonal := in_all > DIAGONAL_SHRINKAGE):
        typical = typical_correlation(engine, summary.scatter, summary.total if worth is None else worth, from_gaps)
        correlation = xp.where(diagonal, typical, 0.0)
    return fields | {"shrinkage": shrinkage, "gap_shrinkage": from_gaps, "correlation": correlation}
