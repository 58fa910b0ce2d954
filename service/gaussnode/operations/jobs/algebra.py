"""Making one Gaussian from others, and drawing from one."""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import batch_length, is_shared
from gaussnode.batching.status import ItemRefusal, failing, require
from gaussnode.beliefs import gaussian as formulas
from gaussnode.beliefs import update
from gaussnode.beliefs.covariance import checks
from gaussnode.beliefs.covariance.base import Definite
from gaussnode.beliefs.covariance.dense import Semidefinite
from gaussnode.beliefs.density import Score
from gaussnode.beliefs.forms import Form
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.product import Natural, natural_product, product
from gaussnode.engines.arrays import all_true, any_true
from gaussnode.engines.kernels.draws import standard_normal
from gaussnode.engines.linear import take_coordinates, take_submatrices
from gaussnode.engines.protocol import Array, Device
from gaussnode.errors import Place
from gaussnode.operations.jobs.inputs import GivenGaussian, GivenNoise, GivenSemidefinite, accepted
from gaussnode.operations.jobs.results import FORM, with_fitted, written

FACTORS = Place("/factors")


def marginal(runner: Runner, given: GivenGaussian, indices: Array, form: Form) -> Results:
    def of_block(joint: Gaussian) -> Results:
        return written(runner.device, formulas.marginal(joint, indices), form)

    results = runner.map(of_block, [given], max(given.width, indices.shape[0] ** 2))
    return with_fitted(runner.device, results, given.fitted)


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
    runner: Runner, given: GivenGaussian, order: Array, values: Array, form: Form, outputs: Collection[str]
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

    width = max(dimension, (dimension - known) ** 2 * ("gaussian" in outputs)) if given.shared else dimension**2
    return runner.map(of_block, [_Reordered(given, order[None, :]), values], width)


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
        # With more rows than sources of spread it is singular in every form, which is the better thing to say.
        if form not in ("covariance", "second_moment") or (added is None and linear.shape[1] > linear.shape[2]):
            require(runner.device, checks.full_rank(covariance), FORM)
        return written(runner.device, Gaussian(mean, covariance), form)

    return runner.map(of_block, [given, matrix, offset, noise], max(matrix.shape[1:]) ** 2)


def observe(
    runner: Runner,
    given: GivenGaussian,
    matrix: Array,
    y: Array,
    noise: GivenNoise,
    form: Form,
    outputs: Collection[str],
) -> Results:
    device, (count, dimension) = runner.device, matrix.shape[1:]

    def of_block(prior: Gaussian, linear: Array, values: Array, added: Definite) -> Results:
        readings = update.readings_of(linear, values, added)
        solve = update.update_entries if form == "covariance" else update.update
        posterior = solve(device, [update.Factor(prior), readings], prior.mean)
        require(device, posterior.status, FORM)
        results = written(device, posterior.gaussian, form) if "gaussian" in outputs else {}
        if "log_evidence" in outputs:
            results["log_evidence"] = update.log_evidence(prior, readings, posterior)
        return results

    noise_per_row = noise.spread.ndim == 3 and (not is_shared(noise) or any_true(device, device.xp.isnan(y)))
    width = max(dimension * max(dimension, count), count**2 * noise_per_row)
    return runner.map(of_block, [given, matrix, y, noise], width)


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

    inputs = [_GivenNatural(*each) if each.form == "natural" else each for each in given]
    return runner.map(of_block, [powers, *inputs], given[0].vector.shape[-1] ** 2 * -(-len(given) // 2))


def sample(runner: Runner, given: GivenGaussian, count: int, seed: int, kept: Array | None = None) -> Results:
    """Draws (B, count, D), made on the host. If only the items marked in `kept` are here, each keeps its own draws."""
    shape = (batch_length(given) if kept is None else kept.shape[0], count, given.vector.shape[1])
    standard = runner.to_device(standard_normal(seed, math.prod(shape)).reshape(shape))
    standard, results = standard if kept is None else standard[kept], {"seed": runner.device.xp.asarray(seed)}
    if standard.shape[0] != 1:
        width = max(given.width, count * shape[2])
        return runner.map(lambda *block: {"x": formulas.draws(*block)}, [given, standard], width) | results
    draws = partial(formulas.draws, given.read(runner.device))
    x = runner.map(lambda z: {"x": draws(z[None, ...])[0, ...]}, [standard[0, ...]], shape[2])["x"]
    return {"x": x[None, ...]} | results
