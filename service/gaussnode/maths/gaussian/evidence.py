"""Combining evidence about one vector, as least squares: by QR, unless the summed precision is well conditioned."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from gaussnode.maths import checks
from gaussnode.maths.arrays import all_true, any_true, joined
from gaussnode.maths.definite import Definite, Factored, matvec
from gaussnode.maths.engine import Array, Engine
from gaussnode.maths.gaussian.forms import Gaussian

MAX_ORIGINS, FAR_IN_SDS = 24, 1e6
# Up to this inflation, the normal equations keep twelve digits of a step. So it must be short, too.
SUMS_SUFFICE, SHORT_IN_SDS = 1e4, 1e3


class Evidence(NamedTuple):
    """The penalty |designᵀδ − target|²/2 on a step δ. `design` is (B, D, M) and `target` (B, M)."""

    design: Array
    target: Array
    precision: Definite | None = None
    """What `design` is the root of, if that is known."""

    def matrix(self, engine: Engine) -> Array:
        return engine.gram(self.design) if self.precision is None else self.precision.matrix()

    def pull(self, engine: Engine) -> Array:
        return matvec(engine, self.design, self.target, self.precision.root_triangle if self.precision else "")


def evidence_of(gaussian: Gaussian, origin: Array) -> Evidence:
    offset, precision = gaussian.mean - origin, gaussian.precision
    target = offset if origin is gaussian.mean else gaussian.covariance.whiten(offset)
    return Evidence(precision.root(), target, precision)


def combine(
    engine: Engine, origin: Array, evidence_at: Callable[[Array], Sequence[Evidence]]
) -> tuple[Gaussian, Callable[[], Array]]:
    """The Gaussian that the evidence about x − `origin` gives, and a function for the squared misfit left."""
    xp = engine.xp
    for _ in range(MAX_ORIGINS):
        evidence = evidence_at(origin)
        step, precision, misfit = _by_normal_equations(engine, evidence) or _by_qr(engine, evidence)
        origin, length = origin + step, xp.abs(step)
        # A long step to a small mean has rounded away that mean's digits. From there, the next one is short.
        long = length * engine.diagonal(precision.lower) > FAR_IN_SDS
        if not (any_true(engine, long) and any_true(engine, long & (length > 16 * xp.abs(origin)))):
            break
    return Gaussian(origin, precision.inverse), misfit


Solution = tuple[Array, Factored, Callable[[], Array]]


def _by_normal_equations(engine: Engine, evidence: Sequence[Evidence]) -> Solution | None:
    """A fraction of QR's arithmetic. None where it would lose digits that QR keeps."""
    matrix = reduce(operator.add, (each.matrix(engine) for each in evidence))
    precision = Factored(engine, engine.cholesky(matrix), matrix=matrix)
    if not precision.has_inflation_below(SUMS_SUFFICE):
        return None
    step = precision.solve(reduce(operator.add, (each.pull(engine) for each in evidence)))
    if not all_true(engine, engine.xp.abs(step) * engine.diagonal(precision.lower) < SHORT_IN_SDS):
        return None

    def misfit() -> Array:
        residuals = (matvec(engine, design.mT, step) - target for design, target, _ in evidence)
        return reduce(operator.add, (engine.dot(each, each) for each in residuals))

    return step, precision, misfit


def _by_qr(engine: Engine, evidence: Sequence[Evidence]) -> Solution:
    """The factor of [design; target] is [[P, 0], [cᵀ, misfit]], with PPᵀ the precision and Pᵀδ = c."""
    design = joined(engine, [each.design for each in evidence], 2)
    target = joined(engine, [each.target for each in evidence], 1)
    dimension, terms = design.shape[1:]
    if design.shape[0] == 1 and target.shape[0] > terms:
        # Many targets share the design: solve for unit targets once, and combine the answers.
        lower = engine.triangularise(joined(engine, [design, engine.xp.eye(terms)[None, ...]], 1))
        projected = matvec(engine, lower[:, dimension:, :].mT, target)
        step, rest = projected[:, :dimension], projected[:, dimension:]
    else:
        lower = engine.triangularise(joined(engine, [design, target[:, None, :]], 1))
        step, rest = lower[:, dimension, :dimension], lower[:, dimension, dimension:]
    precision = Factored(engine, lower[:, :dimension, :dimension])
    checks.require_full_rank(precision, checks.FORM)
    return precision.inverse.colour(step), precision, lambda: engine.dot(rest, rest)
