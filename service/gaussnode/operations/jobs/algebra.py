"""Making one Gaussian from others, and drawing from one."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import batch_length, is_shared
from gaussnode.batching.parts import with_fallback
from gaussnode.batching.status import ItemRefusal, failing, require
from gaussnode.beliefs import gaussian as formulas
from gaussnode.beliefs import update
from gaussnode.beliefs.covariance import checks, low_rank
from gaussnode.beliefs.covariance.base import Definite
from gaussnode.beliefs.covariance.dense import Semidefinite
from gaussnode.beliefs.covariance.diagonal import Diagonal
from gaussnode.beliefs.density import Score
from gaussnode.beliefs.forms import Form
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.product import Natural, natural_product, product
from gaussnode.engines.arrays import all_true, any_true
from gaussnode.engines.kernels.draws import standard_normal
from gaussnode.engines.linear import matvec, take_coordinates, take_submatrices
from gaussnode.engines.protocol import Array, Device
from gaussnode.errors import Place
from gaussnode.operations.jobs import singular
from gaussnode.operations.jobs.inputs import GivenGaussian, GivenNoise, GivenSemidefinite, accepted
from gaussnode.operations.jobs.results import FACTORS, FORM, with_fitted, written
from gaussnode.operations.jobs.singular import or_singular

VALUES, READINGS = Place("/values"), Place("/y")


def marginal(runner: Runner, given: GivenGaussian, indices: Array, form: Form) -> Results:
    device, kept = runner.device, None if given.form in ("variance", "covariance_factor") else indices
    if kept is None:
        # These forms are taken apart as they stand, so nothing is as large as the whole covariance.
        parts = {name: getattr(given, name) for name in ("vector", "spread", "variance")}
        taken = {name: take_coordinates(device, each, indices) for name, each in parts.items() if each is not None}
        given = given._replace(vector=taken["vector"], spread=taken["spread"], variance=taken.get("variance"))

    def of_block(joint: Gaussian) -> Results:
        return written(device, joint if kept is None else formulas.marginal(joint, kept), form)

    def definite(joint: GivenGaussian) -> Results:
        return runner.map(of_block, [joint], max(joint.width, indices.shape[0] ** 2))

    results = or_singular(runner, definite, partial(singular.marginal, runner, kept, form), given)
    return with_fitted(device, results, given.fitted)


class _Reordered(NamedTuple):
    """A Gaussian that is read with its coordinates in `order` (1, D)."""

    given: GivenGaussian
    order: Array

    @property
    def shared(self) -> bool:
        return self.given.shared

    def read(self, device: Device) -> Gaussian:
        given, order = self.given, self.order[0, :]
        if all_true(device, order[1:] > order[:-1]):
            return given.read(device)
        if given.form == "covariance":
            # A matrix that is far from singular is valid in every order, so it need not be factorised as it was sent.
            vector = take_coordinates(device, given.vector, order)
            spread = take_submatrices(device, given.spread, order)
            with suppress(ItemRefusal):
                gaussian = given._replace(vector=vector, spread=spread).read(device)
                if all_true(device, gaussian.covariance.is_far_from_singular()):
                    return gaussian
        return formulas.marginal(given.read(device), order)


def condition(
    runner: Runner,
    given: GivenGaussian,
    order: Array,
    values: Array,
    form: Form,
    outputs: Collection[str],
    place: Place = VALUES,
) -> Results:
    """`order` lists the coordinates of `values` (B, M) and then the rest."""
    device, known, dimension = runner.device, values.shape[-1], order.shape[0]
    # A shared covariance is the same object in every block.
    partition = cache(formulas.partition) if given.shared else formulas.partition

    def of_block(joint: Gaussian, seen: Array) -> Results:
        parts = partition(joint.covariance, known)
        results = written(device, formulas.conditional(joint.mean, parts, seen), form) if "gaussian" in outputs else {}
        if "log_evidence" in outputs:
            results["log_evidence"] = Score(device, seen, Gaussian(joint.mean[:, :known], parts.leading)).log_density()
        return results

    def definite(joint: GivenGaussian, seen: Array) -> Results:
        width = max(joint.width, (dimension - known) ** 2 * ("gaussian" in outputs))
        return runner.map(of_block, [_Reordered(joint, order[None, :]), seen], width)

    otherwise = partial(singular.condition, runner, order, form, outputs, place)
    return or_singular(runner, definite, otherwise, given, values)


def affine(
    runner: Runner,
    given: GivenGaussian,
    matrix: Array,
    offset: Array | None,
    noise: GivenSemidefinite | None,
    form: Form,
) -> Results:
    def of_block(gaussian: Gaussian, linear: Array, shift: Array | None, added: Semidefinite | None) -> Results:
        mean, covariance = formulas.affine(gaussian, linear, shift, added)
        # With more rows than sources of spread it is singular, whatever rounding makes of its entries.
        if form not in ("covariance", "second_moment") or (added is None and linear.shape[1] > linear.shape[2]):
            require(runner.device, checks.full_rank(covariance), FORM)
        return written(runner.device, Gaussian(mean, covariance), form)

    def definite(*inputs: object) -> Results:
        return runner.map(of_block, inputs, max(given.width, max(matrix.shape[1:]) ** 2))

    def may_be_singular() -> Array:
        """Unless the noise is definite, the matrix alone can make the result singular."""
        xp = runner.device.xp
        return xp.ones(1, dtype=xp.bool) if noise is None else singular.may_be_singular(runner, [given, noise])

    inputs = (given, matrix, offset, noise)
    return with_fallback(runner, definite, partial(singular.affine, runner, form), may_be_singular, inputs)


def observe(
    runner: Runner,
    given: GivenGaussian,
    matrix: Array,
    y: Array,
    noise: GivenNoise,
    form: Form,
    outputs: Collection[str],
    offset: Array | None = None,
    place: Place = READINGS,
    noise_has_nulls: bool = False,
) -> Results:
    device, (count, dimension) = runner.device, matrix.shape[1:]
    noise = noise.without_nulls(device, y) if noise_has_nulls else noise

    def of_block(prior: Gaussian, linear: Array, values: Array, shift: Array | None, added: Definite) -> Results:
        values = values if shift is None else values - shift
        readings = update.readings_of(linear, values, added)
        solve = update.update_entries if form == "covariance" else update.update
        posterior = solve(device, [update.Factor(prior), readings], prior.mean)
        require(device, posterior.status, FORM)
        results = written(device, posterior.gaussian, form) if "gaussian" in outputs else {}
        if "innovation" in outputs:
            results["innovation"] = values - matvec(device, linear, prior.mean)
        if "mahalanobis_squared" in outputs:
            results["mahalanobis_squared"] = posterior.misfit()
        if "log_evidence" in outputs:
            results["log_evidence"] = update.log_evidence(prior, readings, posterior)
        return results

    noise_per_row = noise.spread.ndim == 3 and (not is_shared(noise) or any_true(device, device.xp.isnan(y)))
    width = max(dimension * max(dimension, count), count**2 * noise_per_row, given.width)

    def definite(*inputs: object) -> Results:
        return runner.map(of_block, inputs, width)

    otherwise = partial(singular.observe, runner, form, outputs, place, width)
    return or_singular(runner, definite, otherwise, given, matrix, y, offset, noise)


class _GivenNatural(GivenGaussian):
    """A factor in the natural form, which need not be proper."""

    def read(self, device: Device) -> Natural:  # type: ignore[override]
        if self.fitted:
            self.fitted.read(device)
        return Natural(self.vector, accepted(device, checks.symmetric(device, self.spread), self.place))


def multiply(runner: Runner, given: Sequence[GivenGaussian], powers: Array | None, form: Form) -> Results:
    """`powers` is (B, factors)."""
    device = runner.device
    cancels = any(each.form == "natural" for each in given) or (powers is not None and any_true(device, powers < 0))

    def as_natural(factor: Gaussian | Natural) -> Natural:
        return factor if isinstance(factor, Natural) else Natural(*written(device, factor, "natural").values())

    def of_block(exponents: Array | None, *factors: Gaussian | Natural) -> Results:
        terms = [(each, None if exponents is None else exponents[:, at : at + 1]) for at, each in enumerate(factors)]
        if form == "natural":
            naturals = [as_natural(each).to_power(power) for each, power in terms]
            phi1, phi2 = accepted(device, natural_product(device, naturals), FACTORS)
            return {"gaussian/phi1": phi1, "gaussian/phi2": phi2}
        if exponents is not None:
            reason = "Every power is 0, so nothing is left. Give some factor a positive power."
            nothing_left = device.xp.all(exponents == 0, axis=1)
            require(device, failing(device, nothing_left, "not_positive_definite", reason), FACTORS)
        proper = [update.Factor(each, power) for each, power in terms if isinstance(each, Gaussian)]
        naturals = [each.to_power(power) for each, power in terms if isinstance(each, Natural)]
        if cancels:
            return written(device, accepted(device, product(device, proper, naturals), FACTORS), form)
        solve = update.update_entries if form == "covariance" else update.update
        return written(device, accepted(device, solve(device, proper, proper[0].gaussian.mean)[:2], FORM), form)

    def definite(*inputs: object) -> Results:
        return runner.map(of_block, inputs, given[0].dimension ** 2 * -(-len(given) // 2))

    if form == "natural":  # Which a singular factor has not, nor any product of one.
        return definite(powers, *(_GivenNatural(*each) if each.form == "natural" else each for each in given))
    factors = (_GivenNatural(*each) if each.form == "natural" else each for each in given)
    return or_singular(runner, definite, partial(singular.multiply, runner, form), powers, *factors)


def sample(runner: Runner, given: GivenGaussian, count: int, seed: int, kept: Array | None = None) -> Results:
    """Draws (B, count, D), made on the host. If only the items marked in `kept` are here, each keeps its own draws."""
    device, shape = (
        runner.device,
        (batch_length(given) if kept is None else kept.shape[0], count, normals_per_draw(given)),
    )
    standard = runner.to_device(standard_normal(seed, math.prod(shape)).reshape(shape))
    standard, results = standard if kept is None else standard[kept], {"seed": device.xp.asarray(seed)}
    if given.form == "covariance_factor":
        parts = (given.read_mean(device), given.spread, given.variance)
        return _draws(runner, partial(low_rank.draws, device), parts, standard, given) | results
    if given.form == "variance":
        return _draws(runner, formulas.draws, singular.ReadBy(given, _with_constants), standard, given) | results

    def definite(gaussian: GivenGaussian, normals: Array) -> Results:
        return _draws(runner, formulas.draws, gaussian, normals, gaussian)

    return or_singular(runner, definite, partial(singular.sample, runner), given, standard) | results


def _with_constants(given: GivenGaussian, device: Device) -> Gaussian:
    """Variances of 0 do no harm to a draw."""
    return Gaussian(given.read_mean(device), Diagonal(device, given.spread))


def normals_per_draw(given: GivenGaussian) -> int:
    if given.form != "covariance_factor":
        return given.dimension
    return int(given.spread.shape[2]) + given.dimension * (given.variance is not None)


def _draws(
    runner: Runner, draw: Callable[..., Array], source: object, standard: Array, given: GivenGaussian
) -> Results:
    """`draw(source, normals)`, in blocks of items, or for a lone item in blocks of its draws."""
    width = max(given.dimension, standard.shape[2])
    if standard.shape[0] != 1:
        inputs, width = [source, standard], max(given.width, standard.shape[1] * width)
        return runner.map(lambda *block: {"x": draw(*block)}, inputs, width)
    (read,) = runner.read([source])
    return {
        "x": runner.map(lambda z: {"x": draw(read, z[None, ...])[0, ...]}, [standard[0, ...]], width)["x"][None, ...]
    }
