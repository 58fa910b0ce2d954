"""Log-densities of points, and what an anomaly score needs beside them."""

from collections.abc import Collection

from gaussnode.errors import Place
from gaussnode.maths.arrays import LOG_2PI, any_true, as_float, lazy, refuse_items, take_items, with_batch
from gaussnode.maths.definite import Definite, Diagonal
from gaussnode.maths.engine import Array, Engine, Results
from gaussnode.maths.gaussian import tails
from gaussnode.maths.gaussian.forms import Gaussian, GivenGaussian
from gaussnode.maths.gaussian.missing import Completion, Group, group_rows, is_well_conditioned, map_groups
from gaussnode.maths.rows import batch_length, map_rows, read_if_shared, read_whole

# Scaling by this is exact, and brings any finite z-score's intermediate values into range.
RESCUE_SCALE = 2.0**-600
# With fewer rows than this to a Gaussian, grouping them by pattern costs more than it saves.
WORTH_GROUPING = 32
WORTH_GROUPING_WORK = 2**19
SUMMED = ("total",)
_PER_COORDINATE = ("z_scores", "imputed")
_FROM_DISTANCES = frozenset(("observed_count", "log_tail_probability"))


class Score:
    """Complete points `x` (N, D), or (N, 1, D) to meet each of K Gaussians. An output is an attribute."""

    def __init__(self, engine: Engine, x: Array, gaussian: Gaussian) -> None:
        self.engine, self.x, self.gaussian = engine, x, gaussian
        self.covariance = gaussian.covariance

    def select(self, outputs: Collection[str]) -> Results:
        return {name: getattr(self, name) for name in outputs}

    @lazy
    def deviations(self) -> Array:
        return self.x - self.gaussian.mean

    @lazy
    def mahalanobis_squared(self) -> Array:
        return self.covariance.distance_between(self.x, self.gaussian.mean)

    @lazy
    def log_density(self) -> Array:
        """−(d² + p ln 2π + ln|Σ|)/2 over the p coordinates seen."""
        return -0.5 * self.mahalanobis_squared - self.log_normaliser

    @lazy
    def total(self) -> Array:
        total: Array = self.engine.xp.sum(self.log_density, axis=0)
        return total

    @lazy
    def z_scores(self) -> Array:
        """(Λd)ᵢ/√Λᵢᵢ: how far each coordinate is from what the others predict."""
        xp = self.engine.xp
        scales = self.precision_scales()
        scores: Array = self.covariance.solve(self.deviations) / scales
        if any_true(self.engine, ~xp.isfinite(scores) & ~xp.isnan(self.x)):
            rescued = self.covariance.solve(RESCUE_SCALE * self.deviations) / scales / RESCUE_SCALE
            scores = xp.where(xp.isfinite(scores), scores, rescued)
            reason = "A z-score is beyond the range of a double. Rescale the inputs."
            refuse_items(self.engine, xp.isnan(scores) & ~xp.isnan(self.x), Place("/x"), "out_of_range", reason)
        return self.blanked(scores)

    @lazy
    def imputed(self) -> Array:
        if self.x.ndim == 2:
            return self.x
        rows, _, dimension = self.x.shape
        repeated: Array = self.engine.xp.broadcast_to(self.x, (rows, self.gaussian.batch, dimension))
        return repeated

    @lazy
    def log_normaliser(self) -> Array:
        logs = self.covariance.half_log_det() + 0.5 * self.covariance.dimension * LOG_2PI
        return logs if self.x.ndim == 2 else with_batch(self.engine, logs, self.gaussian.batch)[None, :]

    def precision_scales(self) -> Array:
        return self.covariance.inverse.scales()

    def blanked(self, scores: Array) -> Array:
        return scores


class _PartialScore(Score):
    """Points (N, D) in which NaN is a coordinate to marginalise out."""

    @lazy
    def missing(self) -> Array:
        mask: Array = self.engine.xp.isnan(self.x)
        return mask

    @lazy
    def mahalanobis_squared(self) -> Array:
        return self.covariance.distance_squared(self.deviations)

    @lazy
    def imputed(self) -> Array:
        filled: Array = self.engine.xp.where(self.missing, self.gaussian.mean + self.expected(), self.x)
        return filled

    @lazy
    def log_normaliser(self) -> Array:
        seen = as_float(self.engine, self.engine.xp.count_nonzero(~self.missing, axis=-1))
        # Nothing seen has a density of exactly 1, whatever the determinants round to.
        logs: Array = self.engine.xp.where(seen > 0, self.half_log_det() + 0.5 * LOG_2PI * seen, 0.0)
        return logs

    def blanked(self, scores: Array) -> Array:
        nulled: Array = self.engine.xp.where(self.missing, self.engine.xp.nan, scores)
        return nulled

    def half_log_det(self) -> Array:
        raise NotImplementedError

    def expected(self) -> Array:
        """The conditional mean of the deviations, right wherever a coordinate is missing."""
        raise NotImplementedError


class MaskedScore(_PartialScore):
    """The plain way: factorise each row's own covariance, with the identity for what is missing."""

    def __init__(self, engine: Engine, x: Array, gaussian: Gaussian, one_pattern: bool = False) -> None:
        super().__init__(engine, x, gaussian)
        self.covariance = gaussian.covariance.without(self.missing[:1, :] if one_pattern else self.missing)

    @lazy
    def deviations(self) -> Array:
        seen: Array = self.engine.xp.where(self.missing, 0.0, self.x - self.gaussian.mean)
        return seen

    def half_log_det(self) -> Array:
        return self.covariance.half_log_det()

    def expected(self) -> Array:
        return self.gaussian.covariance.times(self.covariance.solve(self.deviations))


class CompletedScore(_PartialScore):
    """The fast way, for rows that share a well-conditioned covariance and lack equally many `columns`."""

    def __init__(self, engine: Engine, x: Array, gaussian: Gaussian, columns: Array) -> None:
        super().__init__(engine, x, gaussian)
        self.completion = Completion(engine, self.covariance, x - gaussian.mean, columns)

    @lazy
    def deviations(self) -> Array:
        return self.completion.deviations

    def half_log_det(self) -> Array:
        return self.completion.half_log_det()

    def precision_scales(self) -> Array:
        result: Array = self.engine.xp.sqrt(self.completion.precision_diagonal())
        return result

    def expected(self) -> Array:
        return self.deviations


def log_density(
    engine: Engine,
    x: Array,
    given: GivenGaussian,
    fitted: tails.Fitted | None,
    all_pairs: bool,
    has_missing: bool,
    outputs: Collection[str],
) -> Results:
    """Each output as (N, …), or (N, K, …) for all pairs. `total` is summed over the first axis."""
    xp = engine.xp
    wanted = {"mahalanobis_squared" if name in _FROM_DISTANCES else name for name in outputs}
    if all_pairs:
        results = score_all_pairs(engine, x, read_whole(engine, given), has_missing, wanted)
    elif has_missing:
        results = _score_with_missing(engine, x, given, wanted)
    else:
        # Under one dense Gaussian, a distance is a primitive's work on the rows as they lie.
        direct = batch_length(given) == 1 and given.form != "variance" and wanted.isdisjoint(_PER_COORDINATE)
        width = engine.points_width(1, x.shape[1]) if direct else given.width
        results = map_rows(
            engine, lambda *block: Score(engine, *block).select(wanted), [x, given], width, SUMMED, not direct
        )
    if not _FROM_DISTANCES.isdisjoint(outputs):
        distances = results["mahalanobis_squared"]
        seen = xp.count_nonzero(~xp.isnan(x), axis=-1) if has_missing else xp.full(1, x.shape[-1])
        seen = seen[:, None] if all_pairs else seen
        results["observed_count"] = xp.broadcast_to(seen, distances.shape)
        if "log_tail_probability" in outputs:
            results["log_tail_probability"] = _log_tails(engine, distances, as_float(engine, seen), fitted)
    return {name: results[name] for name in outputs}


def _log_tails(engine: Engine, distances: Array, seen: Array, fitted: tails.Fitted | None) -> Array:
    all_pairs = distances.ndim == 2
    if not distances.size:
        return distances
    if fitted is not None:
        per_item = not all_pairs and fitted.rows.shape[0] > 1
        tails.require_enough_rows(engine, fitted, seen if per_item else engine.xp.max(seen))
        if all_pairs:
            fitted = fitted._replace(rows=fitted.rows[None, :], ddof=fitted.ddof[None, :])
    width = 4 * (distances.shape[1] if all_pairs else 1)
    inputs = [distances, seen, fitted]
    return map_rows(engine, lambda *block: {"tail": tails.log_tail(engine, *block)}, inputs, width)["tail"]


def all_pairs_width(gaussians: Gaussian, outputs: Collection[str] = ()) -> int:
    dimension = gaussians.covariance.dimension
    per_coordinate = isinstance(gaussians.covariance, Diagonal) or "z_scores" in outputs
    return (
        gaussians.batch * dimension
        if per_coordinate
        else gaussians.covariance.engine.points_width(gaussians.batch, dimension)
    )


def score_all_pairs(
    engine: Engine, x: Array, gaussians: Gaussian, has_missing: bool, outputs: Collection[str]
) -> Results:
    xp, (rows, dimension), count = engine.xp, x.shape, gaussians.batch

    def complete(block: Array) -> Results:
        return Score(engine, block[:, None, :], gaussians).select(outputs)

    def masked(block: Array) -> Results:
        def of_pairs(pairs: Array) -> Results:
            points = take_items(engine, block, pairs // count)
            return MaskedScore(engine, points, gaussians.take(pairs % count)).select(per_pair)

        per_pair = {"log_density" if name == "total" else name for name in outputs}
        flat = map_rows(engine, of_pairs, [xp.arange(block.shape[0] * count)], _masked_width(gaussians.covariance))
        grid = {name: xp.reshape(value, (block.shape[0], count, *value.shape[1:])) for name, value in flat.items()}
        return {name: xp.sum(grid["log_density"], axis=0) if name == "total" else grid[name] for name in outputs}

    if not (has_missing and count):
        return map_rows(engine, complete, [x], all_pairs_width(gaussians, outputs), SUMMED)
    if rows < WORTH_GROUPING * count:
        return map_rows(engine, masked, [x], count * dimension, SUMMED)
    groups = group_rows(engine, xp.isnan(x))
    each = [_score_groups(engine, x, gaussians.take(xp.full(1, item)), groups, outputs) for item in range(count)]
    return {name: xp.stack([scores[name] for scores in each], axis=int(name != "total")) for name in outputs}


def _score_with_missing(engine: Engine, x: Array, given: GivenGaussian, outputs: Collection[str]) -> Results:
    count, dimension = batch_length((x, given)), x.shape[-1]
    if given.shared and given.form != "variance" and count > 1 and count * dimension**3 >= WORTH_GROUPING_WORK:
        x = with_batch(engine, x, count)
        groups = group_rows(engine, engine.xp.isnan(x))
        return _score_groups(engine, x, read_if_shared(engine, given), groups, outputs)
    width = dimension if given.form == "variance" else dimension**2
    return map_rows(engine, lambda *block: MaskedScore(engine, *block).select(outputs), [x, given], width, SUMMED)


def _score_groups(
    engine: Engine, x: Array, gaussian: Gaussian, groups: list[Group], outputs: Collection[str]
) -> Results:
    xp, covariance, dimension = engine.xp, gaussian.covariance, x.shape[-1]
    fast = not isinstance(covariance, Diagonal) and is_well_conditioned(covariance)

    def of_group(rows: Array, columns: Array) -> Results:
        points = xp.take(x, rows, axis=0)
        centred = Gaussian(take_items(engine, gaussian.mean, rows), covariance)
        if columns.shape[1] == 0:
            return Score(engine, points, centred).select(outputs)
        if fast:
            return CompletedScore(engine, points, centred, columns).select(outputs)
        return MaskedScore(engine, points, centred, one_pattern=columns.shape[0] == 1).select(outputs)

    def width(group: Group) -> int:
        patterns, lacking = group.columns.shape
        if patterns == 1 or lacking == 0:
            return int(dimension)
        if not fast:
            return _masked_width(covariance)
        return int(lacking * dimension if "z_scores" in outputs else max(dimension, lacking**2))

    return map_groups(engine, of_group, groups, width, SUMMED)


def _masked_width(covariance: Definite) -> int:
    return covariance.dimension if isinstance(covariance, Diagonal) else covariance.dimension**2
