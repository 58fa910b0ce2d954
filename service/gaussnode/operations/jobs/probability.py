"""The probability of boxes: what is exact goes block by block, and the rest is then sampled."""

from functools import partial
from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import batch_length, map_leaves
from gaussnode.batching.status import failing, require
from gaussnode.engines.arrays import nonzero_or_one
from gaussnode.engines.protocol import Array, Device
from gaussnode.errors import Place, refusal
from gaussnode.models.box import pair
from gaussnode.models.box.estimate import Tally, sample, tallies_for
from gaussnode.models.box.exact import Spread, exact_part
from gaussnode.models.box.interval import Intervals
from gaussnode.models.box.plan import planned
from gaussnode.operations.jobs.inputs import GivenGaussian

# A plan takes about D³ operations. So many are done between two checkpoints.
PLANNED_TOGETHER = 2**22
# One plan for so many coordinates takes seconds, in which it cannot be stopped.
MOST_SAMPLED = 1024


class GivenSpread(NamedTuple):
    """A Gaussian of any rank, which is read as its mean and its `Spread`."""

    given: GivenGaussian

    @property
    def shared(self) -> bool:
        return self.given.shared

    def read(self, device: Device) -> tuple[Array, Spread]:
        xp, given = device.xp, self.given
        if given.form == "variance":
            return given.read_mean(device), Spread(xp.sqrt(given.spread))
        mean, covariance = given.read_singular(device)
        if given.form in ("covariance", "second_moment"):
            sds, sent = xp.sqrt(covariance.dense.diagonal()), (covariance.dense.entries, covariance.rounding)
            return mean, Spread(sds, covariance.root / nonzero_or_one(device, sds)[:, :, None], *sent)
        sds = covariance.scales()
        return mean, Spread(sds, covariance.root / nonzero_or_one(device, sds)[:, :, None])


def probability(
    runner: Runner,
    given: GivenGaussian,
    lower: Array,
    upper: Array,
    lower_place: Place,
    kept: Array | None,
    tolerance: float,
    seed: int,
) -> Results:
    """The bounds (B, D) are infinite where there are none. Of a `covariance_factor`, only the rows `kept` are read."""
    device, xp, tallies = runner.device, runner.device.xp, list[Tally]()
    reason = "`lower` is above `upper` at coordinate {coordinate}. Swap them, or send null for no bound."
    require(device, failing(device, lower > upper, "out_of_range", reason), lower_place)
    if kept is not None:
        rows = map_leaves(lambda each: xp.take(each, kept, axis=1), (lower, upper, given._replace(fitted=None)))
        lower, upper, given = rows[0], rows[1], rows[2]._replace(fitted=given.fitted)

    def of_block(gaussian: tuple[Array, Spread], lower: Array, upper: Array, items: Array) -> Results:
        mean, spread = gaussian
        logs, error, intervals, left = exact_part(device, mean, spread, lower, upper)
        if left is not None and spread.root is not None:
            tallies.extend(_tallies(runner, *device.download([items, left, spread.root, *intervals])))
        return {"logs": logs, "error": error}

    width = (
        given.matrix_size if given.form == "variance" or given.dimension == 1 else max(given.matrix_size, pair.WIDTH)
    )
    items = xp.arange(batch_length((given, lower, upper)))
    results = runner.map(of_block, [GivenSpread(given), lower, upper, items], width)
    logs, error = results["logs"], results["error"]
    if tallies:
        sample(runner, tallies, tolerance, seed)
        sampled = np.zeros((2, logs.shape[0]))
        for tally in tallies:
            sampled[:, tally.items] = tally.log_probability, tally.relative_error
        more, more_error = device.upload(list(sampled))
        logs, error = logs + more, xp.where(more > -xp.inf, error, 0.0) + more_error
    logs = xp.minimum(logs, 0.0)
    return {"probability": xp.exp(logs), "log_probability": logs, "relative_error": error}


def _tallies(runner: Runner, items: Array, left: Array, roots: Array, *intervals: Array) -> list[Tally]:
    def of_some(rows: Array) -> list[Tally]:
        bounds = Intervals(*(each[rows] for each in intervals))
        return tallies_for(items[rows], planned(roots[rows] if len(roots) > 1 else roots, bounds, left[rows]))

    if (most := left.sum(axis=1).max()) > MOST_SAMPLED:
        reason = f"A box bounds {most:,} correlated coordinates, and the limit is {MOST_SAMPLED:,}. Bound fewer."
        raise refusal("too_large", reason)
    sampled, step = np.flatnonzero(left.any(axis=1)), max(PLANNED_TOGETHER // left.shape[1] ** 3, 1)
    tasks = [partial(of_some, sampled[first : first + step]) for first in range(0, len(sampled), step)]
    return [tally for some in runner.in_threads(tasks) for tally in some]
