"""KL divergences, item by item or for all pairs."""

import math
from collections.abc import Iterator
from functools import cache, partial

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.pairs import redo_pairs
from gaussnode.batching.parts import with_fallback
from gaussnode.beliefs.covariance.base import Definite
from gaussnode.beliefs.divergence import NearlyEqual, divergence, spread_divergence, spread_divergences_of_all_pairs
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.engines.arrays import any_true
from gaussnode.engines.protocol import Array, Engine
from gaussnode.operations.jobs.inputs import GivenGaussian
from gaussnode.operations.jobs.singular import ReadBy, may_be_singular, or_singular

# A group of nearly equal covariances repays its preparation from this size, and if it is this share of them all.
SMALLEST_GROUP, SMALLEST_SHARE = 8, 1 / 64
# The `spread_divergence` from a group's reference, for each coordinate, up to which a covariance belongs to it.
GROUP_RADIUS = 0.02


def kl(runner: Runner, p: GivenGaussian, q: GivenGaussian) -> Results:
    """A singular p is infinitely far from q, which must be definite."""

    def definite(p: GivenGaussian, q: GivenGaussian) -> Results:
        width = p.dimension if p.shared and q.shared else max(p.matrix_size, q.matrix_size) // (1 + p.is_linear)
        return runner.map(lambda *pair: {"kl": divergence(*pair)}, [p, q], width)

    def infinite(p: GivenGaussian, q: GivenGaussian) -> Results:
        inputs, width = [ReadBy(p, GivenGaussian.read_mean), q], max(p.width, q.width)
        return runner.map(lambda *_: {"kl": runner.device.xp.full(1, math.inf)}, inputs, width)

    return with_fallback(runner, definite, infinite, lambda: may_be_singular(runner, [p]), (p, q))


def kl_of_all_pairs(runner: Runner, p: GivenGaussian, q: GivenGaussian) -> Results:
    others: Gaussian = runner.read_whole(q)

    def infinite(p: GivenGaussian) -> Results:
        row = runner.device.xp.full((1, others.batch), math.inf)
        return runner.map(lambda _: {"kl": row}, [ReadBy(p, GivenGaussian.read_mean)], max(p.width, others.batch))

    definite = partial(_of_low_rank_pairs if q.is_linear else _of_pairs, runner, q, others)
    return or_singular(runner, definite, infinite, p)


def _of_low_rank_pairs(runner: Runner, q: GivenGaussian, others: Gaussian, p: GivenGaussian) -> Results:
    xp, width = runner.device.xp, max(p.matrix_size, q.matrix_size)

    def of_rows(rows: Gaussian) -> Results:
        every = xp.ones((rows.batch, others.batch), dtype=xp.bool)
        return {"kl": redo_pairs(runner, xp.zeros(every.shape), every, divergence, rows, others, width)}

    return runner.map(of_rows, [p], max(others.batch, p.width))


def _of_pairs(runner: Runner, q: GivenGaussian, others: Gaussian, p: GivenGaussian) -> Results:
    device, xp, dimension = runner.device, runner.device.xp, p.vector.shape[-1]
    width = dimension if p.form == q.form == "variance" else dimension**2
    groups = cache(lambda: list(_groups(device, others.covariance)) if width > dimension else [])

    def of_rows(rows: Gaussian) -> Results:
        spreads, inexact = spread_divergences_of_all_pairs(rows.covariance, others.covariance)
        is_common = int(xp.count_nonzero(inexact)) > SMALLEST_SHARE * inexact.size
        for members, group in groups() if is_common else ():
            if any_true(device, near := xp.any(inexact & members, axis=1) & _is_near(rows.covariance, group.reference)):
                pairs = near[:, None] & members
                found = group.spread_divergences(rows.covariance.take(xp.nonzero(near)[0]))
                spreads[pairs], inexact[pairs] = (xp.reshape(each, (-1,)) for each in found)
        spreads = redo_pairs(runner, spreads, inexact, spread_divergence, rows.covariance, others.covariance, width)
        return {"kl": 0.5 * (spreads + others.covariance.distance_squared(rows.mean[:, None, :] - others.mean))}

    return runner.map(of_rows, [p], max(others.batch * dimension, p.width))


def _is_near(covariances: Definite, reference: Definite) -> Array:
    spreads = spread_divergences_of_all_pairs(covariances, reference)[0][:, 0]
    return abs(spreads) < GROUP_RADIUS * reference.dimension


def _groups(engine: Engine, covariances: Definite) -> Iterator[tuple[Array, NearlyEqual]]:
    """Each large group of nearly equal ones, with a mask of its members. Otherwise every pair would be factorised."""
    xp, free = engine.xp, engine.xp.ones(covariances.batch, dtype=engine.xp.bool)
    for _ in range(round(1 / SMALLEST_SHARE)):
        if (left := xp.nonzero(free)[0]).shape[0] < SMALLEST_GROUP:
            return
        members = free & _is_near(covariances, reference := covariances.take(left[:1]))
        free = free & ~members & (xp.arange(covariances.batch) != left[0])
        if (items := xp.nonzero(members)[0]).shape[0] >= max(SMALLEST_GROUP, SMALLEST_SHARE * covariances.batch):
            yield members, NearlyEqual(covariances.take(items), reference)
