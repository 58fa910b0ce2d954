"""The probability of a box."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from gaussnode.engines.protocol import Array
from gaussnode.errors import Code, Place
from gaussnode.models.box import pair
from gaussnode.models.box.estimate import ROUND_SIZES, SHIFTS
from gaussnode.operations.answers import Fields, Result
from gaussnode.operations.estimate import LAUNCHES, PASS, Estimate, reading_scratch, reading_work
from gaussnode.operations.gaussians import Gaussian
from gaussnode.operations.jobs.inputs import GivenGaussian
from gaussnode.operations.jobs.probability import probability
from gaussnode.operations.route import BatchRoute, Job
from gaussnode.operations.schema import Seed
from gaussnode.operations.shapes import Shapes
from gaussnode.wire.fields import Numbers, Tensor

# The work of one interval's probability, or of a draw from it.
INTERVAL_WORK = 10 * PASS


@dataclass(frozen=True)
class Bounds(Numbers):
    """Any number will do, since an infinity says what null does."""

    def _forbidden(self, values: Array, finite: bool) -> Iterator[tuple[Array, Code, str]]:
        return iter(())


Bound = Annotated[Tensor, Bounds("D", missing=True)]


class ProbabilityRequest(BatchRoute):
    path, summary = "gaussian/probability", "The probability of a box, or the cumulative distribution"
    example = {
        "gaussian": {"mean": [1.0, -2.0, 0.0], "covariance": [[2.0, 0.6, 0.3], [0.6, 1.0, -0.2], [0.3, -0.2, 1.0]]},
        "lower": [0.0, None, -1.0],
        "upper": [2.0, -1.5, 1.0],
    }

    gaussian: Gaussian
    """The distribution. It may be singular."""
    lower: Bound | None = None
    """(D): the least value of each coordinate. A null is no bound."""
    upper: Bound | None = None
    """(D): the greatest value of each coordinate. A null is no bound."""
    tolerance: Annotated[float, Field(gt=0, le=1)] = 1e-3
    """The `relative_error` at which sampling stops."""
    seed: Seed = 0
    """One seed gives one answer."""

    result = Fields(
        "ProbabilityResult",
        probability=Result("That every coordinate is within its bounds."),
        log_probability=Result("Its log, which is right also where the probability underflows.", unbounded=True),
        relative_error=Result("A 99% bound on the error, as a share. It is over `tolerance` if time ran out."),
    )

    def prepare(self) -> Job:
        shapes = Shapes(self)
        given, dimension = self.gaussian.given(), shapes["D"]
        lower, upper = _filled(self.lower, -np.inf, dimension), _filled(self.upper, np.inf, dimension)
        kept, read = None, given
        if given.form == "covariance_factor":
            # Rows that no box bounds are left out, so no matrix is as large as D by D. One must be left.
            is_bounded = (lower > -np.inf).any(axis=0) | (upper < np.inf).any(axis=0)
            kept = np.flatnonzero(is_bounded) if is_bounded.any() else np.zeros(1, int)
            read = given._replace(vector=given.vector[:, : len(kept)], spread=given.spread[:, : len(kept)])
        is_coupled = given.form != "variance" and read.dimension > 1
        estimate = _estimate(shapes, read, _most_bounded(lower, upper) if is_coupled else 0)
        place = self.lower.place if self.lower else Place("/lower")
        return Job(estimate, probability, (given, lower, upper, place, kept, self.tolerance, self.seed), shapes)


def _estimate(shapes: Shapes, read: GivenGaussian, coupled: int) -> Estimate:
    """It counts one round of sampling. Later ones end with the time, so they need no limit."""
    items, size, launches = shapes.items, read.dimension, LAUNCHES
    work = reading_work(read) + items * shapes["D"] * INTERVAL_WORK
    scratch = reading_scratch(read) + 2 * shapes.numbers
    if coupled:
        work += items * (pair.WIDTH * INTERVAL_WORK + size**2)
    if coupled > 2:
        work += items * coupled * (4 * coupled * size + SHIFTS * ROUND_SIZES[0] * (INTERVAL_WORK + coupled))
        scratch, launches = scratch + items * (coupled + 5) ** 2, launches + 20 * coupled
    return Estimate(size, shapes.numbers, 3 * items, work, scratch, launches, shapes["D"] if size < shapes["D"] else 0)


def _filled(bound: Tensor | None, none: float, dimension: int) -> Array:
    if bound is None:
        return np.full((1, dimension), none)
    return np.where(np.isnan(bound.values), none, bound.values) if bound.has_missing else bound.values


def _most_bounded(lower: Array, upper: Array) -> int:
    return int(((lower > -np.inf) | (upper < np.inf)).sum(axis=1).max(initial=0))
