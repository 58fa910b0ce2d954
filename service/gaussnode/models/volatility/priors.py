"""The coordinates in which the parameters are searched for, which have no bounds, and the priors on them."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from gaussnode.engines.protocol import Array
from gaussnode.models.volatility.model import Parameters
from gaussnode.nodes import scalar

# The mean, the level, logit φ, ln σ, ln(ν − 2), and the logit of the share of glitches.
MEAN, LEVEL, PERSISTENCE, INNOVATION, DOF, GLITCH = range(6)
# Four have Gaussian priors. In daily returns, σ is about 0.15 and ν about 10.
GAUSSIAN = [MEAN, LEVEL, INNOVATION, DOF]
MEANS, SDS = np.array([0.0, 0.0, math.log(0.15), math.log(8)]), np.array([10.0, 10.0, 1.5, 1.5])
# (1 + φ)/2 has this Beta prior, as in Kim, Shephard and Chib (1998).
PERSISTENCE_PRIOR = (20.0, 1.5)
# The Beta prior of the share of glitches: one in a thousand on average, and in most series far fewer.
GLITCH_PRIOR = (0.1, 100.0)
# Roughly the priors' curvature, which keeps a step short in a coordinate of which the data say nothing.
CURVATURE = np.diag([SDS[0] ** -2, SDS[1] ** -2, 0.5, SDS[2] ** -2, SDS[3] ** -2, GLITCH_PRIOR[0]])


class Noise(NamedTuple):
    is_student: bool
    has_glitches: bool


def start(glitches: Array, count: Array) -> Array:
    """Typical coordinates (B, 6), for series with about so many glitches among so many values."""
    coordinates = np.zeros((len(count), len(CURVATURE)))
    coordinates[:, GAUSSIAN], coordinates[:, PERSISTENCE] = MEANS, special.logit(0.96)
    coordinates[:, GLITCH] = np.log((glitches + GLITCH_PRIOR[0]) / (count + GLITCH_PRIOR[1]))
    return coordinates


def parameters_at(coordinates: Array, noise: Noise, rounding_variance: Array) -> Parameters:
    """Of coordinates (B, K, 6)."""
    return Parameters(
        mean=coordinates[..., MEAN],
        level=coordinates[..., LEVEL],
        persistence=special.expit(coordinates[..., PERSISTENCE]),
        innovation_std=np.exp(coordinates[..., INNOVATION]),
        dof=np.where(noise.is_student, 2 + np.exp(coordinates[..., DOF]), np.nan),
        glitch_share=special.expit(coordinates[..., GLITCH]) * noise.has_glitches,
        rounding_variance=rounding_variance,
        level_rate=np.zeros_like(rounding_variance),
    )


def cost(coordinates: Array, noise: Noise) -> Array:
    """−ln of the prior density of φ itself, and of each other coordinate (…, 6) that this noise has."""
    gaussians = scalar.cost_p(np, ((coordinates[..., GAUSSIAN] - MEANS) / SDS) ** 2, -2 * np.log(SDS))
    total: Array = (gaussians if noise.is_student else gaussians[..., :-1]).sum(axis=-1)
    (a, b), logit = PERSISTENCE_PRIOR, coordinates[..., PERSISTENCE]
    total += special.betaln(a, b) + (a + b - 1) * math.log(2)
    total -= (a - 1) * np.log1p(special.expit(logit)) + (b - 1) * special.log_expit(-logit)
    if noise.has_glitches:
        (a, b), logit = GLITCH_PRIOR, coordinates[..., GLITCH]
        total += special.betaln(a, b) - a * special.log_expit(logit) - b * special.log_expit(-logit)
    return total
