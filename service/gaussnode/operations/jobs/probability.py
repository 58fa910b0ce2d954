"""The probability of boxes: what is exact goes block by block, and the rest is then sampled."""

from functools import partial

import numpy as np

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import batch_length
from gaussnode.batching.status import failing, require
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.covariance.diagonal import Diagonal
from gaussnode.beliefs.gaussian import Gaussian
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


def probability(
    runner: Runner,
    given: GivenGaussian,
    lower: Array,
    upper: Array,
    lower_place: Place,
    tolerance: float,
    seed: int,
) -> Results:
    """The bounds (B, D) are infinite where there are none."""
    device, xp, size, tallies = runner.device, runner.device.xp, lower.shape[1], list[Tally]()

    def of_block(gaussian: Gaussian, lower: Array, upper: Array, items: Array) -> Results:
        reason = "`lower` is above `upper` at coordinate {coordinate}. Swap them, or send null for no bound."
        require(device, failing(device, lower > upper, "out_of_range", reason), lower_place)
        spread = _spread_of(device, gaussian)
        logs, error, intervals, left = exact_part(device, gaussian.mean, spread, lower, upper)
        if left is not None and spread.root is not None:
            tallies.extend(_tallies(runner, *device.download([items, left, spread.root, *intervals])))
        return {"logs": logs, "error": error}

    width = size if given.form == "variance" or size == 1 else max(size * size, pair.WIDTH)
    results = runner.map(of_block, [given, lower, upper, xp.arange(batch_length((given, lower, upper)))], width)
    logs, error = results["logs"], results["error"]
    if tallies:
        sample(runner, tallies, tolerance, seed)
        sampled = np.zeros((2, logs.shape[0]))
        for tally in tallies:
            sampled[:, tally.items] = tally.log_probability, tally.relative_error
        more, more_error = device.upload(list(sampled))
        logs, error = logs + more, error + more_error
    logs = xp.minimum(logs, 0.0)
    return {"probability": xp.exp(logs), "log_probability": logs, "relative_error": error}


def _spread_of(device: Device, gaussian: Gaussian) -> Spread:
    covariance = gaussian.covariance
    sds = covariance.scales()
    if isinstance(covariance, Diagonal):
        return Spread(sds)
    root = covariance.root() / device.xp.where(sds > 0, sds, 1.0)[:, :, None]
    return Spread(sds, root, covariance.entries if isinstance(covariance, Dense) else None)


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
