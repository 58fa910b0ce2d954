"""The second way through each route that takes a singular Gaussian, for the items that the definite way refuses."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import is_shared
from gaussnode.batching.parts import Way, with_fallback
from gaussnode.batching.status import ItemRefusal, require
from gaussnode.beliefs import constraints, singular
from gaussnode.beliefs.covariance.dense import Semidefinite
from gaussnode.beliefs.covariance.diagonal import Diagonal
from gaussnode.beliefs.forms import Form
from gaussnode.beliefs.product import Natural
from gaussnode.beliefs.singular import Lost, Singular
from gaussnode.engines.arrays import joined
from gaussnode.engines.linear import matvec, outer
from gaussnode.engines.protocol import Array, Device
from gaussnode.errors import Place, Refusal
from gaussnode.operations.jobs.inputs import GivenGaussian, GivenNoise, GivenSemidefinite
from gaussnode.operations.jobs.results import FACTORS, FIELDS, FORM


class ReadBy(NamedTuple):
    """An input that `Runner.map` reads by `method(given, device)`, in place of its own `read`."""

    given: Any
    method: Callable[[Any, Device], Any]

    @property
    def shared(self) -> bool:
        return is_shared(self.given)

    def read(self, device: Device) -> Any:
        return self.method(self.given, device)


def semidefinite(given: GivenGaussian) -> ReadBy:
    """For `Runner.map`: the formula gets a `Singular`."""
    return ReadBy(given, GivenGaussian.read_singular)


def may_be_singular(runner: Runner, inputs: Sequence[Any]) -> Array:
    """The items (B) in which any Gaussian or noise among these inputs may be."""
    device, given = runner.device, [each for each in inputs if isinstance(each, GivenGaussian | GivenNoise)]

    def of_block(*marks: Array) -> Results:
        return {"": device.xp.any(joined(device, [each[:, None] for each in marks], 1), axis=1)}

    readers = [ReadBy(each, type(each).may_be_singular) for each in given]
    return runner.map(of_block, readers, sum(each.width for each in given))[""]


def or_singular(runner: Runner, definite: Way, otherwise: Way, *inputs: Any) -> Results:
    """`definite(*inputs)`. An item that it refuses goes to `otherwise` if an input of its own may be singular."""
    return with_fallback(runner, definite, otherwise, lambda: may_be_singular(runner, inputs), inputs)


def with_remedy(refused: Refusal, given: GivenGaussian, remedy: str) -> Refusal:
    """The same refusal, which also says what to do where the Gaussian may be singular on purpose."""
    if given.form.startswith(("precision", "natural")):
        return refused
    advice = f" If it is meant to be singular, {remedy}."
    offenders = [
        each._replace(reason=each.reason + advice * ("not_positive" in each.code)) for each in refused.offenders
    ]
    return ItemRefusal(offenders, refused.items) if isinstance(refused, ItemRefusal) else Refusal(offenders)


def written(device: Device, gaussian: Singular, form: Form, lost: Lost | None = None, place: Place = FORM) -> Results:
    vector, spread, status = singular.to_form(device, gaussian, form, lost or singular.as_sent(gaussian))
    require(device, status, place)
    return {f"gaussian/{FIELDS[form][0]}": vector, f"gaussian/{FIELDS[form][1]}": spread}


def moments(runner: Runner, outputs: Collection[str], given: GivenGaussian) -> Results:
    def of_block(gaussian: Singular) -> Results:
        results = {"mean": gaussian.mean}
        if "covariance" in outputs:
            fields = written(runner.device, gaussian, "covariance", place=Place("/gaussian"))
            results["covariance"] = fields["gaussian/covariance"]
        if "second_moment" in outputs:
            results["second_moment"] = gaussian.covariance.dense.entries + outer(gaussian.mean, gaussian.mean)
        return {name: results[name] for name in outputs}

    return runner.map(of_block, [semidefinite(given)], given.dimension**2)


def marginal(runner: Runner, indices: Array | None, form: Form, given: GivenGaussian) -> Results:
    """With no `indices`, the whole Gaussian."""

    def of_block(joint: Singular) -> Results:
        return written(runner.device, joint if indices is None else singular.marginal(joint, indices), form)

    kept = given.dimension if indices is None else indices.shape[0]
    return runner.map(of_block, [semidefinite(given)], max(given.width, kept**2))


def _posterior(
    device: Device, found: constraints.Posterior, form: Form, outputs: Collection[str], place: Place
) -> Results:
    require(device, found.contradicted, place)
    require(device, found.too_sharp, FORM)
    results = written(device, found.gaussian, form, found.lost) if "gaussian" in outputs else {}
    scores = {"log_evidence": found.log_evidence, "mahalanobis_squared": found.misfit}
    return results | {name: value for name, value in scores.items() if name in outputs}


def condition(
    runner: Runner,
    order: Array,
    form: Form,
    outputs: Collection[str],
    place: Place,
    given: GivenGaussian,
    values: Array,
) -> Results:
    device, xp, known, dimension = runner.device, runner.device.xp, values.shape[1], order.shape[0]
    picks = xp.astype(order[None, :known, None] == xp.arange(dimension), xp.float64)

    def of_block(joint: Singular, seen: Array) -> Results:
        found = constraints.observe(joint, picks, seen, None, Diagonal(device, xp.zeros((1, known))))
        rest = singular.marginal(found.gaussian, order[known:])
        found = found._replace(gaussian=rest, lost=singular.as_sent(rest))
        return _posterior(device, found, form, outputs, place)

    width = max(given.width, (dimension - known) ** 2 * ("gaussian" in outputs))
    return runner.map(of_block, [semidefinite(given), values], width)


def affine(
    runner: Runner,
    form: Form,
    given: GivenGaussian,
    matrix: Array,
    offset: Array | None,
    noise: GivenSemidefinite | None,
) -> Results:
    def of_block(gaussian: Singular, linear: Array, shift: Array | None, added: Semidefinite | None) -> Results:
        result, lost = singular.affine(gaussian, linear, shift, added)
        return written(runner.device, result, form, lost)

    return runner.map(of_block, [semidefinite(given), matrix, offset, noise], max(matrix.shape[1:]) ** 2)


def observe(
    runner: Runner,
    form: Form,
    outputs: Collection[str],
    place: Place,
    width: int,
    given: GivenGaussian,
    matrix: Array,
    y: Array,
    offset: Array | None,
    noise: GivenNoise,
) -> Results:
    device = runner.device

    def of_block(prior: Singular, linear: Array, values: Array, shift: Array | None, added: Any) -> Results:
        results = _posterior(device, constraints.observe(prior, linear, values, shift, added), form, outputs, place)
        if "innovation" in outputs:
            results["innovation"] = (values if shift is None else values - shift) - matvec(device, linear, prior.mean)
        return results

    return runner.map(
        of_block, [semidefinite(given), matrix, y, offset, ReadBy(noise, GivenNoise.read_singular)], width
    )


def multiply(runner: Runner, form: Form, powers: Array | None, *given: GivenGaussian) -> Results:
    """A factor in the natural form reads itself as a `Natural`."""
    device = runner.device

    def of_block(exponents: Array | None, *factors: Singular | Natural) -> Results:
        terms = [(each, None if exponents is None else exponents[:, at : at + 1]) for at, each in enumerate(factors)]
        proper = [(each, power) for each, power in terms if isinstance(each, Singular)]
        naturals = [each.to_power(power) for each, power in terms if isinstance(each, Natural)]
        result, lost, faults, too_sharp = constraints.multiply(device, proper, naturals)
        require(device, faults, FACTORS)
        require(device, too_sharp, FORM)
        return written(device, result, form, lost)

    inputs = [each if each.form == "natural" else semidefinite(each) for each in given]
    return runner.map(of_block, [powers, *inputs], given[0].dimension ** 2 * len(given))


def sample(runner: Runner, given: GivenGaussian, standard: Array) -> Results:
    width = max(given.width, standard.shape[1] * standard.shape[2])
    return runner.map(lambda *block: {"x": singular.draws(*block)}, [semidefinite(given), standard], width)
