"""Marginals, conditionals, linear maps and draws, all by way of square roots."""

from collections.abc import Collection
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from gaussnode.errors import Place, Refusal
from gaussnode.maths import checks
from gaussnode.maths.arrays import all_true, joined, take_coordinates, take_submatrices
from gaussnode.maths.definite import FAR_FROM_SINGULAR, Definite, Factored, matvec
from gaussnode.maths.engine import Array, Engine, Results
from gaussnode.maths.gaussian.density import Score
from gaussnode.maths.gaussian.forms import Form, Gaussian, GivenGaussian, write
from gaussnode.maths.rows import batch_length, map_rows


class GivenSemidefinite(NamedTuple):
    """Covariances (B, M, M) that may be singular, not yet checked."""

    matrices: Array
    place: Place

    @property
    def shared(self) -> bool:
        return bool(self.matrices.shape[0] == 1)

    def read(self, engine: Engine) -> Factored:
        return checks.read_semidefinite(engine, checks.symmetric(engine, self.matrices, self.place), self.place)


def marginal(engine: Engine, given: GivenGaussian, indices: Array, form: Form) -> Results:
    def of_block(gaussian: Gaussian) -> Results:
        mean = take_coordinates(engine, gaussian.mean, indices)
        return write(engine, Gaussian(mean, gaussian.covariance.select(indices)), form)

    return map_rows(engine, of_block, [given], max(given.width, indices.shape[0] ** 2))


class _Reordered(NamedTuple):
    """A Gaussian that is read with its coordinates in `order` (1, D)."""

    given: GivenGaussian
    order: Array

    @property
    def shared(self) -> bool:
        return self.given.shared

    def read(self, engine: Engine) -> Gaussian:
        given, order = self.given, self.order[0, :]
        if all_true(engine, order[1:] > order[:-1]):
            return given.read(engine)
        if given.form == "covariance":
            # A matrix that is far from singular is valid in every order, so one factorisation does.
            vector, spread = (
                take_coordinates(engine, given.vector, order),
                take_submatrices(engine, given.spread, order),
            )
            with suppress(Refusal):
                gaussian = given._replace(vector=vector, spread=spread).read(engine)
                if gaussian.covariance.is_far_from_singular():
                    return gaussian
        mean, covariance = given.read(engine)
        return Gaussian(take_coordinates(engine, mean, order), covariance.select(order))


def condition(
    engine: Engine, given: GivenGaussian, order: Array, values: Array, form: Form, outputs: Collection[str]
) -> Results:
    """`order` lists the coordinates of `values` (B, M) and then the rest.

    In that order the factor of Σ is [[A, 0], [B, C]]: the mean moves by BA⁻¹d, and the covariance is CCᵀ.
    """
    known = values.shape[-1]

    def split(covariance: Definite) -> tuple[Factored, Array, Factored]:
        whole = covariance if isinstance(covariance, Factored) else Factored(engine, covariance.cholesky())
        return (
            Factored(engine, whole.lower[:, :known, :known]),
            whole.lower[:, known:, :known],
            whole.given_leading(known),
        )

    # A shared covariance is the same object in every block.
    parts_of = cache(split) if given.shared else split

    def of_block(gaussian: Gaussian, seen: Array) -> Results:
        mean, (of_known, crossed, of_rest) = gaussian.mean, parts_of(gaussian.covariance)
        evidence = Score(engine, seen, Gaussian(mean[:, :known], of_known))
        results = {"log_evidence": evidence.log_density} if "log_evidence" in outputs else {}
        if "gaussian" in outputs:
            shift = matvec(engine, crossed, of_known.whiten(evidence.deviations))
            results = write(engine, Gaussian(mean[:, known:] + shift, of_rest), form) | results
        return results

    dimension = order.shape[0]
    width = max(dimension, (dimension - known) ** 2 * ("gaussian" in outputs)) if given.shared else dimension**2
    return map_rows(engine, of_block, [_Reordered(given, order[None, :]), values], width)


def affine(
    engine: Engine,
    given: GivenGaussian,
    matrix: Array,
    offset: Array | None,
    noise: GivenSemidefinite | None,
    form: Form,
) -> Results:
    """Ax + b + noise has mean Aμ + b, and [A Σ^½, N^½] is a square root of its covariance."""

    def of_block(gaussian: Gaussian, linear: Array, shift: Array | None, added: Factored | None) -> Results:
        mean = matvec(engine, linear, gaussian.mean)
        mean = mean if shift is None else mean + shift
        span = gaussian.covariance.times_root(linear)
        if form == "covariance" and added is not None and added.checked:
            total = engine.add_gram(added.matrix(), 1.0, span)
            # Its inverse is below the noise's, which bounds its inflations with no need to factorise it.
            if all_true(engine, engine.diagonal(total) * added.inverse_diagonal < FAR_FROM_SINGULAR):
                return {"gaussian/mean": mean, "gaussian/covariance": total}
        covariance = Factored(engine, span=span if added is None else joined(engine, [span, added.span], 2))
        # With more rows than sources of spread it is singular in every form, which is the better thing to say.
        if form not in ("covariance", "second_moment") or covariance.span.shape[1] > covariance.span.shape[2]:
            checks.require_full_rank(covariance, checks.FORM)
        return write(engine, Gaussian(mean, covariance), form)

    return map_rows(engine, of_block, [given, matrix, offset, noise], max(matrix.shape[1:]) ** 2)


def sample(engine: Engine, given: GivenGaussian, count: int, seed: int) -> Results:
    """μ + Lz as (B, count, D). L is the covariance's factor in every form, and z is drawn on the host."""
    batch, dimension = batch_length(given), given.vector.shape[1]
    draws = engine.xp.reshape(engine.standard_normal(seed, batch * count * dimension), (batch, count, dimension))

    def coloured(gaussian: Gaussian, standard: Array) -> Array:
        covariance = gaussian.covariance
        if given.form != "variance":
            covariance = Factored(engine, covariance.cholesky())
        return covariance.colour_columns(standard.mT).mT + gaussian.mean[:, None, :]

    if batch != 1:
        width = max(given.width, count * dimension)
        return map_rows(engine, lambda *block: {"x": coloured(*block)}, [given, draws], width)
    gaussian = given.read(engine)
    x = map_rows(engine, lambda z: {"x": coloured(gaussian, z[None, ...])[0, ...]}, [draws[0, ...]], dimension)
    return {"x": x["x"][None, ...]}
