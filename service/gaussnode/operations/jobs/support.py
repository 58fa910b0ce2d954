"""`allow_singular`: scoring points on the support of each Gaussian that has a direction with no spread."""

from collections.abc import Callable, Collection
from functools import partial

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import batch_length, take_items
from gaussnode.batching.parts import in_parts
from gaussnode.beliefs import support
from gaussnode.beliefs.support import ConstantsScore, Support, SupportScore
from gaussnode.engines.arrays import any_true, with_batch
from gaussnode.engines.linear import outer
from gaussnode.engines.protocol import Array, Device
from gaussnode.errors import Refusal
from gaussnode.operations.jobs import scores
from gaussnode.operations.jobs.inputs import GivenGaussian
from gaussnode.operations.jobs.singular import ReadBy, with_remedy

REMEDY = 'send "allow_singular": true for the density on its support'


def log_density(
    runner: Runner,
    x: Array,
    given: GivenGaussian,
    all_pairs: bool,
    has_missing: bool,
    outputs: Collection[str],
    allow_singular: bool,
) -> Results:
    """`scores.log_density`, for Gaussians that may be singular."""
    if not allow_singular:
        try:
            return scores.log_density(runner, x, given, all_pairs, has_missing, outputs)
        except Refusal as refused:
            raise with_remedy(refused, given, REMEDY) from None
    xp, each = runner.device.xp, [name for name in {*outputs, "log_density"} if name != "total"]
    if not batch_length(given):  # What an empty batch shares may be singular, and is of no account.
        given = GivenGaussian("variance", given.vector, xp.ones((0, given.dimension)), given.place)
    marks = runner.map(lambda found: {"": found}, [ReadBy(given, _has_null_directions)], given.width)[""]
    if not any_true(runner.device, marks):
        return scores.log_density(runner, x, given, all_pairs, has_missing, outputs)

    def definite(points: Array, gaussians: GivenGaussian) -> Results:
        return scores.log_density(runner, points, gaussians, all_pairs, has_missing, each)

    def on_support(points: Array, gaussians: GivenGaussian) -> Results:
        return _on_support(runner, points, gaussians, all_pairs, has_missing, each)

    if all_pairs:
        # Checked whole, so that a faulty item is named by its place in the batch that was sent.
        runner.map(lambda mean: {}, [ReadBy(given, GivenGaussian.read_mean)], given.width)
        ways = (partial(_by_gaussian, runner, way, x) for way in (definite, on_support))
        results = _swapped(runner, in_parts(runner, next(ways), next(ways), marks, [given]))
    else:
        results = in_parts(runner, definite, on_support, marks, [x, given])
    return {name: xp.sum(results["log_density"], axis=0) if name == "total" else results[name] for name in outputs}


def _by_gaussian(runner: Runner, way: Callable[..., Results], x: Array, given: GivenGaussian) -> Results:
    return _swapped(runner, way(x, given))


def _swapped(runner: Runner, results: Results) -> Results:
    permute = runner.device.xp.permute_dims
    return {name: permute(value, (1, 0, *range(2, value.ndim))) for name, value in results.items()}


def _has_null_directions(given: GivenGaussian, device: Device) -> Array:
    spread = given.spread
    if given.form == "variance":
        return given.may_be_singular(device)
    if given.is_linear:
        # The route sends a `variance` this way only if it is all 0 or all positive.
        return given.may_be_singular(device)
    if given.form == "covariance":
        return support.has_null_directions(device, spread)
    if given.form == "second_moment":
        return support.has_null_directions(device, spread - outer(given.vector, given.vector))
    return support.has_null_root(device, given.read_singular(device).covariance.root)


def _read(given: GivenGaussian, device: Device, whole: bool = False) -> tuple[Array, Array | Support]:
    """The mean, with the variances or a root. With every coordinate seen, the `whole` root has one `Support`."""
    if given.form == "variance" or given.is_linear:
        mean, root = given.read_mean(device), given.spread
    else:
        mean, (_, root, _) = given.read_singular(device)
    return mean, Support(device, root) if whole and given.form != "variance" else root


def _on_support(
    runner: Runner, x: Array, given: GivenGaussian, all_pairs: bool, has_missing: bool, outputs: Collection[str]
) -> Results:
    device, xp = runner.device, runner.device.xp
    wanted = {"mahalanobis_squared", "rank", *outputs} - {"observed_count", "log_tail_probability"}

    def of_block(points: Array, gaussian: tuple[Array, Array | Support]) -> Results:
        mean, spread = gaussian
        score: SupportScore | ConstantsScore
        if isinstance(spread, Support):
            score = SupportScore(device, points, mean, spread)
        elif given.form == "variance":
            score = ConstantsScore(device, points, mean, spread)
        else:
            score = SupportScore(device, points, mean, Support(device, spread, ~xp.isnan(points)))
        return {name: getattr(score, name)() for name in wanted}

    def paired(points: Array, gaussians: GivenGaussian) -> Results:
        width = gaussians.matrix_size if has_missing else gaussians.width
        results = runner.map(of_block, [points, ReadBy(gaussians, partial(_read, whole=not has_missing))], width)
        count = batch_length((points, gaussians))
        results["observed_count"] = xp.count_nonzero(~xp.isnan(points), axis=-1)
        results = {name: with_batch(device, value, count) for name, value in results.items()}
        if "log_tail_probability" in outputs:
            # The tail after shrinkage is for a covariance that has an inverse.
            fitted = gaussians.fitted and gaussians.fitted._replace(shrinkage=None, gap_shrinkage=None)
            distances = results["mahalanobis_squared"]
            results["log_tail_probability"] = scores.log_tails(runner, distances, results["rank"], None, fitted)
        return {name: results[name] for name in outputs}

    if not all_pairs:
        return paired(x, given)
    columns = []
    for item in range(batch_length(given)):
        runner.watch.checkpoint()
        columns.append(paired(x, take_items(device, given, xp.full(1, item))))
    return {name: xp.stack([each[name] for each in columns], axis=1) for name in outputs}
