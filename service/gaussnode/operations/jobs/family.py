"""The Gaussian as an exponential family: its moments, its forms, and the statistics of points."""

from collections.abc import Callable, Collection
from functools import partial

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import batch_length
from gaussnode.beliefs.covariance import checks
from gaussnode.beliefs.forms import Form
from gaussnode.beliefs.gaussian import Gaussian, entropy, log_normaliser, second_moment
from gaussnode.beliefs.scalar import LOG_2PI
from gaussnode.engines.arrays import with_batch
from gaussnode.engines.linear import outer, symmetrised
from gaussnode.engines.protocol import Array
from gaussnode.errors import Place, Refusal
from gaussnode.operations.jobs import singular
from gaussnode.operations.jobs.inputs import GivenGaussian, accepted
from gaussnode.operations.jobs.results import with_fitted, written


def moments(runner: Runner, given: GivenGaussian, outputs: Collection[str]) -> Results:
    formulas: dict[str, Callable[[Gaussian], Array]] = {
        "mean": lambda gaussian: gaussian.mean,
        "covariance": lambda gaussian: accepted(
            runner.device, checks.writable_matrix(gaussian.covariance, "covariance"), Place("/gaussian")
        ),
        "second_moment": second_moment,
        "g": log_normaliser,
        "entropy": entropy,
    }
    has_matrix = "covariance" in outputs or "second_moment" in outputs

    def definite(each: GivenGaussian) -> Results:
        width = max(given.dimension**2 * has_matrix, each.width)
        return runner.map(lambda gaussian: {name: formulas[name](gaussian) for name in outputs}, [each], width)

    def mean_alone(each: GivenGaussian) -> Results:
        return runner.map(lambda mean: {"mean": mean}, [singular.ReadBy(each, GivenGaussian.read_mean)], each.width)

    if "g" in outputs or "entropy" in outputs:
        try:
            return definite(given)
        except Refusal as refused:
            raise singular.with_remedy(refused, given, "leave `g` and `entropy` out of `outputs`") from None
    otherwise = partial(singular.moments, runner, outputs) if has_matrix else mean_alone
    return singular.or_singular(runner, definite, otherwise, given)


def convert(runner: Runner, given: GivenGaussian, form: Form) -> Results:
    def definite(each: GivenGaussian) -> Results:
        return runner.map(partial(written, runner.device, form=form), [each], max(each.dimension**2, each.width))

    if form.startswith(("precision", "natural")):
        results = definite(given)
    else:
        otherwise = partial(singular.marginal, runner, None, form)
        results = singular.or_singular(runner, definite, otherwise, given)
    return with_fitted(runner.device, results, given.fitted)


def statistics(runner: Runner, x: Array, outputs: Collection[str]) -> Results:
    """u(x) = (x, xxᵀ) and f = −(D/2) ln 2π of each point."""
    count, dimension = x.shape
    results = {"u1": x, "f": runner.device.xp.full(count, -0.5 * dimension * LOG_2PI)}
    if "u2" in outputs:
        results |= runner.map(lambda points: {"u2": outer(points, points)}, [x], dimension**2)
    return {name: results[name] for name in outputs}


def summed_statistics(runner: Runner, x: Array, weights: Array | None, outputs: Collection[str]) -> Results:
    """As a batch of one."""
    device, xp, count = runner.device, runner.device.xp, batch_length((x, weights))

    def of_block(points: Array, shares: Array) -> Results:
        sums = {"u1": shares @ points, "f": -0.5 * x.shape[-1] * LOG_2PI * xp.sum(shares)}
        if "u2" in outputs:
            sums["u2"] = symmetrised(xp.matmul((points if weights is None else points * shares[:, None]).mT, points))
        return sums

    shares = xp.ones(count) if weights is None else with_batch(device, weights, count)
    sums = runner.sum(of_block, [with_batch(device, x, count), shares], x.shape[-1])
    return {name: sums[name][None, ...] for name in outputs}
