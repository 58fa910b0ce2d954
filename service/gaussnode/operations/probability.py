"""The probability of a box."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from gaussnode.engines.protocol import Array
from gaussnode.errors import Code, Place
from gaussnode.models.box import pair, plan
from gaussnode.models.box.estimate import ROUND_SIZES, SHIFTS
from gaussnode.operations.answers import Fields, Result
from gaussnode.operations.estimate import LAUNCHES, PASS, Estimate, reading_scratch, reading_work
from gaussnode.operations.gaussians import Gaussian
from gaussnode.operations.jobs.probability import probability
from gaussnode.operations.route import BatchRoute, Job
from gaussnode.operations.schema import Seed
from gaussnode.operations.shapes import Shapes
from gaussnode.wire.fields import Numbers, Tensor

# The first box to be sampled may wait for a compiler. This is enough work to keep that off the event loop.
COMPILING_WORK = 10**8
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
        "lower": [[0.0, None, -1.0], [None, None, None]],
        "upper": [2.0, -1.5, None],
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
        given, dimension, items = self.gaussian.given(), shapes["D"], shapes.items
        lower, upper = _filled(self.lower, -np.inf, dimension), _filled(self.upper, np.inf, dimension)
        work, scratch = reading_work(given) + items * dimension * INTERVAL_WORK, reading_scratch(given)
        launches, coupled = LAUNCHES, 0
        if given.form != "variance" and dimension > 1:
            work += items * (pair.WIDTH * INTERVAL_WORK + dimension**2)
            coupled = 2 if dimension == 2 else _most_bounded(lower, upper)
        if coupled > 2:
            # For the first round of sampling. Later ones end with the time, so no limit is needed on them.
            work += items * coupled * (4 * coupled * dimension + SHIFTS * ROUND_SIZES[0] * (INTERVAL_WORK + coupled))
            work += 0 if plan.is_compiled() else COMPILING_WORK
            scratch, launches = scratch + items * (coupled + 10) * (coupled + 10), launches + 20 * coupled
        estimate = Estimate(dimension, shapes.numbers, 3 * items, work, scratch + lower.size + upper.size, launches)
        place = self.lower.place if self.lower else Place("/lower")
        return Job(estimate, probability, (given, lower, upper, place, self.tolerance, self.seed), shapes)


def _filled(bound: Tensor | None, none: float, dimension: int) -> Array:
    if bound is None:
        return np.full((1, dimension), none)
    return np.where(np.isnan(bound.values), none, bound.values) if bound.has_missing else bound.values


def _most_bounded(lower: Array, upper: Array) -> int:
    return int((np.isfinite(lower) | np.isfinite(upper)).sum(axis=1).max(initial=0))
