"""Scoring points under Gaussians. Rows with nulls are grouped by pattern where enough of them share a covariance."""

from collections.abc import Collection

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import batch_length, map_leaves, take_items
from gaussnode.batching.patterns import Group, group_rows, map_groups
from gaussnode.batching.status import failing, require
from gaussnode.beliefs import shrunk, tails
from gaussnode.beliefs.covariance.base import Definite
from gaussnode.beliefs.covariance.diagonal import Diagonal
from gaussnode.beliefs.covariance.low_rank import LowRank
from gaussnode.beliefs.density import CompletedScore, MaskedScore, Score
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.missing import suits_completion
from gaussnode.engines.arrays import all_true, with_batch
from gaussnode.engines.protocol import Array, Device
from gaussnode.errors import Place
from gaussnode.operations.jobs import few_points
from gaussnode.operations.jobs.inputs import GivenFitted, GivenGaussian

# With fewer rows than this to a Gaussian, grouping them by pattern costs more than it saves.
WORTH_GROUPING = 32
WORTH_GROUPING_WORK = 2**19
SUMMED = ("total",)
_PER_COORDINATE = ("z_scores", "imputed")
_FROM_DISTANCES = frozenset(("observed_count", "log_tail_probability"))


def _named(score: Score, outputs: Collection[str]) -> Results:
    return {name: getattr(score, name)() for name in outputs}


def log_density(
    runner: Runner,
    x: Array,
    given: GivenGaussian,
    all_pairs: bool,
    has_missing: bool,
    outputs: Collection[str],
) -> Results:
    """Each output as (N, …), or (N, K, …) for all pairs. `total` is summed over the first axis."""
    engine, xp = runner.device, runner.device.xp
    wanted = {"mahalanobis_squared" if name in _FROM_DISTANCES else name for name in outputs}
    was_shrunk = given.fitted is not None and given.fitted.is_shrunk
    needs_traces = was_shrunk and "log_tail_probability" in outputs and given.form != "variance"
    if needs_traces and has_missing:
        wanted.add("inverse_traces")
    if all_pairs:
        results = score_all_pairs(runner, x, runner.read_whole(given), has_missing, wanted)
    elif has_missing:
        results = _score_with_missing(runner, x, given, wanted)
    else:
        results = _score_complete(runner, x, given, wanted)
    if not _FROM_DISTANCES.isdisjoint(outputs):
        distances = results["mahalanobis_squared"]
        seen = xp.count_nonzero(~xp.isnan(x), axis=-1) if has_missing else xp.full(1, x.shape[-1])
        seen = seen[:, None] if all_pairs else seen
        results["observed_count"] = xp.broadcast_to(seen, distances.shape)
        if "log_tail_probability" in outputs:
            traces = results.get("inverse_traces")
            if needs_traces and not has_missing and distances.size:
                traces = _inverse_traces(runner, given)[None, ...] if all_pairs else _inverse_traces(runner, given)
            seen = xp.astype(seen, xp.float64)
            results["log_tail_probability"] = log_tails(runner, distances, seen, traces, given.fitted)
    if "z_scores" in outputs:
        lost = xp.isnan(results["z_scores"]) & ~xp.isnan(x[:, None, :] if all_pairs else x)
        reason = "A z-score is beyond the range of a double. Rescale the inputs."
        require(engine, failing(engine, lost, "out_of_range", reason), Place("/x"))
    return {name: results[name] for name in outputs}


def _score_complete(runner: Runner, x: Array, given: GivenGaussian, outputs: set[str]) -> Results:
    engine, is_one = runner.device, given.shared and given.vector.shape[0] == 1
    if is_one and outputs <= few_points.OUTPUTS and (results := few_points.scores(engine, x, given)):
        return results
    # Under one dense Gaussian, a distance is a primitive's work on the rows as they lie.
    direct = is_one and given.form != "variance" and not given.is_linear and outputs.isdisjoint(_PER_COORDINATE)
    width = engine.points_width(1, x.shape[1]) if direct else given.width
    return runner.map(lambda *each: _named(Score(engine, *each), outputs), [x, given], width, SUMMED, not direct)


def _inverse_traces(runner: Runner, given: GivenGaussian) -> Array:
    """One row for each covariance."""
    alone = given._replace(vector=given.vector[:1, :], fitted=None) if given.shared else given
    return runner.map(lambda each: {"traces": shrunk.inverse_traces(each.covariance)}, [alone], given.width)["traces"]


def log_tails(runner: Runner, distances: Array, seen: Array, traces: Array | None, given: GivenFitted | None) -> Array:
    engine, xp, all_pairs = runner.device, runner.device.xp, distances.ndim == 2
    if not distances.size:
        return distances
    fit = given and (given.read(engine), given.shrunk(engine))
    if given and fit:
        per_item = not all_pairs and batch_length(fit) > 1
        # Shrinkage makes a covariance of any two rows.
        needed = seen if per_item else xp.max(seen)
        needed = needed if fit[1] is None else xp.where(fit[1].amount > 0, 1.0, needed)
        require(engine, tails.enough_rows(engine, fit[0], needed), given.rows_place)
        fit = map_leaves(lambda each: each[None, :], fit) if all_pairs else fit

    def of_block(
        distances: Array, seen: Array, traces: Array | None, fitted: tails.Fitted | None, by: shrunk.Shrunk | None
    ) -> Results:
        if fitted is None or by is None:
            return {"tail": tails.log_tail(engine, distances, seen, fitted)}
        tail = shrunk.log_tail(engine, distances, seen, traces, fitted, by)
        if not all_true(engine, by.amount > 0):
            tail = xp.where(by.amount > 0, tail, tails.log_tail(engine, distances, seen, fitted))
        return {"tail": tail}

    width = 4 * (distances.shape[1] if all_pairs else 1)
    return runner.map(of_block, [distances, seen, traces, *(fit or (None, None))], width)["tail"]


def all_pairs_width(device: Device, gaussians: Gaussian, outputs: Collection[str] = ()) -> int:
    count, dimension = gaussians.batch, gaussians.covariance.dimension
    per_coordinate = isinstance(gaussians.covariance, Diagonal | LowRank) or "z_scores" in outputs
    return count * dimension if per_coordinate else device.points_width(count, dimension)


def score_all_pairs(
    runner: Runner, x: Array, gaussians: Gaussian, has_missing: bool, outputs: Collection[str]
) -> Results:
    engine, xp, (rows, dimension), count = runner.device, runner.device.xp, x.shape, gaussians.batch

    def complete(block: Array) -> Results:
        return _named(Score(engine, block[:, None, :], gaussians), outputs)

    def masked(block: Array) -> Results:
        def of_pairs(pairs: Array) -> Results:
            points = take_items(engine, block, pairs // count)
            return _named(MaskedScore(engine, points, take_items(engine, gaussians, pairs % count)), per_pair)

        per_pair = {"log_density" if name == "total" else name for name in outputs}
        flat = runner.map(of_pairs, [xp.arange(block.shape[0] * count)], _masked_width(gaussians.covariance))
        grid = {name: xp.reshape(value, (block.shape[0], count, *value.shape[1:])) for name, value in flat.items()}
        return {name: xp.sum(grid["log_density"], axis=0) if name == "total" else grid[name] for name in outputs}

    if not (has_missing and count):
        return runner.map(complete, [x], all_pairs_width(engine, gaussians, outputs), SUMMED)
    if rows < WORTH_GROUPING * count:
        return runner.map(masked, [x], count * dimension, SUMMED)
    groups = group_rows(engine, xp.isnan(x))
    one_by_one = (take_items(engine, gaussians, xp.full(1, item)) for item in range(count))
    each = [_score_groups(runner, x, gaussian, groups, outputs) for gaussian in one_by_one]
    return {name: xp.stack([scores[name] for scores in each], axis=int(name != "total")) for name in outputs}


def _score_with_missing(runner: Runner, x: Array, given: GivenGaussian, outputs: Collection[str]) -> Results:
    engine, count, dimension = runner.device, batch_length((x, given)), x.shape[-1]
    if given.shared and given.form != "variance" and count > 1 and count * dimension**3 >= WORTH_GROUPING_WORK:
        x = with_batch(engine, x, count)
        groups = group_rows(engine, engine.xp.isnan(x))
        return _score_groups(runner, x, given.read(engine), groups, outputs)
    return runner.map(
        lambda *block: _named(MaskedScore(engine, *block), outputs), [x, given], given.matrix_size, SUMMED
    )


def _score_groups(
    runner: Runner, x: Array, gaussian: Gaussian, groups: list[Group], outputs: Collection[str]
) -> Results:
    engine, xp, covariance, dimension = runner.device, runner.device.xp, gaussian.covariance, x.shape[-1]
    fast = not isinstance(covariance, Diagonal | LowRank) and suits_completion(covariance)

    def of_group(rows: Array, columns: Array) -> Results:
        points = xp.take(x, rows, axis=0)
        centred = Gaussian(take_items(engine, gaussian.mean, rows), covariance)
        if columns.shape[1] == 0:
            return _named(Score(engine, points, centred), outputs)
        if fast:
            return _named(CompletedScore(engine, points, centred, columns), outputs)
        pattern = xp.isnan(points[:1, :]) if columns.shape[0] == 1 else None
        return _named(MaskedScore(engine, points, centred, pattern), outputs)

    def width(group: Group) -> int:
        patterns, lacking = group.columns.shape
        if patterns == 1 or lacking == 0:
            return int(dimension)
        if not fast:
            return _masked_width(covariance)
        return int(lacking * dimension if "z_scores" in outputs else max(dimension, lacking**2))

    return map_groups(runner, of_group, groups, width, SUMMED)


def _masked_width(covariance: Definite) -> int:
    if isinstance(covariance, LowRank):
        return int(covariance.dimension * covariance.rank)
    return covariance.dimension if isinstance(covariance, Diagonal) else covariance.dimension**2
