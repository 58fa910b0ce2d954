"""A fitted regression, in the data's units. A version 1 model is one with none of the optional parts."""

from collections.abc import Sequence
from typing import NamedTuple

from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.engines.protocol import Array
from gaussnode.models.regression.inputs import Range
from gaussnode.models.regression.shape import Shape


class Inputs(NamedTuple):
    """A Gaussian over (x − centre)/width, from which gaps are filled."""

    centre: Array
    width: Array
    gaussian: Gaussian


class Ends(NamedTuple):
    """For the least and the greatest y (2): the log-precision gains `powers` times the mean's `log_room` from it."""

    y: Array
    powers: Array
    least: Array
    most: Array
    blur: Array


class Model(NamedTuple):
    weights: Gaussian
    noise_weights: Gaussian
    tail_dof: float | None = None
    x_range: Range | None = None
    z_range: Range | None = None
    z_centre: Array | None = None
    inputs: Inputs | None = None
    ends: Ends | None = None
    log_variance_range: Array | None = None
    shape: Shape | None = None
    categories: Sequence[slice] = ()
    """For each category of x, its columns: a 0 or 1 for each of its values."""
    z_categories: Sequence[slice] = ()
