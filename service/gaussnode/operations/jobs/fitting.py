"""Fitting a Gaussian to rows and summaries."""

from collections.abc import Collection, Sequence
from functools import partial, reduce
from typing import NamedTuple

from gaussnode.batching.blocks import Results, Runner
from gaussnode.beliefs.forms import Form
from gaussnode.beliefs.summary import Summary, merge
from gaussnode.engines.protocol import Array, Engine
from gaussnode.errors import Place
from gaussnode.models.gaussian import em
from gaussnode.models.gaussian.estimate import estimate, ledoit_wolf, summarise
from gaussnode.operations.jobs.inputs import GivenSummary, accepted
from gaussnode.operations.jobs.results import selected, written

# Enough to fill the gaps in rows too few for a covariance of their own, when only a summary is wanted.
RESCUE_SHRINKAGE = 0.01
# A width at which any engine takes a single item to a block.
ONE_AT_A_TIME = 2**62


class Options(NamedTuple):
    """`ddof` (B), `shrinkage` (B; None is Ledoit-Wolf) and `variance_floor` (B, D or 1)."""

    ddof: Array
    shrinkage: Array | None
    variance_floor: Array | None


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
    engine, xp = runner.device, runner.device.xp

    def with_gaps(rows: Array, shares: Array | None, earlier: Summary | None, chosen: Options) -> tuple[Summary, Array]:
        shares, shrinkage = xp.ones((1, rows.shape[1])) if shares is None else shares, chosen.shrinkage
        filled = accepted(engine, em.fill_with_means(engine, rows, shares, earlier), place)
        if shrinkage is None:
            shrinkage = ledoit_wolf(runner, filled, shares, summarise(runner, filled, shares))
        fallback = shrinkage if "gaussian" in outputs else xp.maximum(shrinkage, RESCUE_SHRINKAGE)
        found = em.summarise_incomplete(runner, rows, filled, shares, earlier, fallback, chosen.variance_floor)
        return accepted(engine, found, place), shrinkage

    def of_block(rows: Array | None, shares: Array | None, chosen: Options, *given: Summary) -> Results:
        summary, shrinkage = reduce(partial(merge, engine), given) if given else None, chosen.shrinkage
        if rows is not None and has_missing:
            summary, shrinkage = with_gaps(rows, shares, summary, chosen)
        elif rows is not None:
            of_rows = summarise(runner, rows, shares)
            shrinkage = ledoit_wolf(runner, rows, shares, of_rows) if shrinkage is None else shrinkage
            summary = of_rows if summary is None else merge(engine, of_rows, summary)
        assert summary is not None
        assert shrinkage is not None
        names = ("count", "shrinkage", "summary/count", "summary/mean", "summary/scatter")
        results = selected(dict(zip(names, (summary.total, shrinkage, *summary), strict=True)), outputs)
        if "gaussian" in outputs:
            gaussian = accepted(engine, estimate(runner, summary, chosen.ddof, shrinkage, chosen.variance_floor), place)
            results |= written(engine, gaussian, form)
            results |= {"gaussian/fitted/count": summary.total, "gaussian/fitted/ddof": chosen.ddof}
        return results

    if x is None:
        width = summaries[0].summary.scatter.shape[-1] ** 2
    elif not has_missing:
        width = x.shape[2] * max(x.shape[1:])
    else:
        width = x.shape[1] * x.shape[2] ** 2 if em.is_small(*x.shape[1:]) else ONE_AT_A_TIME
    results = runner.map(of_block, [x, weights, options, *summaries], width, arrange=x is None or has_missing)
    if has_missing or any(each.effective_count is not None for each in summaries):
        results |= _effective_counts(engine, x, weights, summaries, results)
    return results


def _effective_counts(
    engine: Engine, x: Array | None, weights: Array | None, summaries: Sequence[GivenSummary], results: Results
) -> Results:
    xp = engine.xp
    effective = xp.zeros(1) if x is None else em.effective_count(engine, x, weights)
    for each in summaries:
        worth = each.summary.total if each.effective_count is None else each.effective_count
        effective = effective + each.weight * worth
    # Rows enough for a covariance are enough for a tail, however cautious.
    dimension = (summaries[0].summary.mean if x is None else x).shape[-1]
    counts = {"summary/": effective, "gaussian/fitted/": xp.maximum(effective, dimension + 1.0)}
    asked = (part for part in counts if f"{part}count" in results)
    return {f"{part}effective_count": xp.minimum(counts[part], results[f"{part}count"]) for part in asked}
