"""Fitting a regression: screen the data, standardise it, sweep, find the noise's shape, and go back to its units."""

import math

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.beliefs.covariance.dense import Spanned
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.engines.arrays import all_true, any_true
from gaussnode.engines.protocol import Array
from gaussnode.errors import refusal
from gaussnode.models.loop import Outcome, Schedule, converge
from gaussnode.models.regression.inputs import Gaps, gaussian_by_em, gaussian_from
from gaussnode.models.regression.mean import Data
from gaussnode.models.regression.model import Ends, Inputs, Model
from gaussnode.models.regression.noise import softened
from gaussnode.models.regression.reading import Columns, Extent, middle_quantile
from gaussnode.models.regression.rows import Linear, moments, triangularised
from gaussnode.models.regression.screening import screen
from gaussnode.models.regression.shape import Shape, fit_shape
from gaussnode.models.regression.sweep import Regression, State

# Added to each squared residual, as a share of y's squared width: an exact fit has no noise to settle on.
LEAST_NOISE = 1e-18
# The distance from an end of y is blurred over this share of the rows, or so many, lest a few of them set its power.
END_SHARE, END_ROWS = 0.01, 3
# Past this, a count no longer changes when a row is added.
MOST_ROWS = 1e15


def fit(
    runner: Runner,
    x: Array,
    y: Array,
    z: Array | None,
    weights: Array | None,
    heavy_tails: bool | str,
    schedule: Schedule,
) -> tuple[Model, Array, Outcome]:
    """`x` is (N, P), `y` and `weights` (N), and `z` (N, Q). Also gives whether each row's y is an outlier."""
    engine, xp = runner.device, runner.device.xp
    used = ~xp.isnan(y) if weights is None else ~xp.isnan(y) & (weights > 0)
    outlier = xp.zeros(y.shape, dtype=xp.bool)

    def rows_of(array: Array) -> Array:
        return array if all_true(engine, used) else array[used]

    def leave_out(rows: Array) -> None:
        outlier[used] = rows
        used[outlier] = False

    def read(array: Array, pointer: str) -> Columns:
        return Columns(runner, rows_of(array), None if weights is None else rows_of(weights), pointer)

    def counted() -> Array:
        counts = rows_of(xp.ones(y.shape) if weights is None else weights)
        _require_rows(float(xp.sum(counts)), weights is not None)
        return counts

    counts, target = counted(), read(y[:, None], "/y")
    if any_true(engine, is_code := xp.isnan(target.cells[0, :])):
        leave_out(is_code)
        counts, target = counted(), read(y[:, None], "/y")
    inputs = read(x, "/x")
    harmful, is_far = screen(runner, inputs, target, counts)
    if any_true(engine, is_far):
        leave_out(is_far)
        counts, target, inputs, harmful = counted(), read(y[:, None], "/y"), read(x, "/x"), harmful[~is_far]
    inputs.drop_fill_values(harmful)
    target.extent = target.extent_of(target.tallies) if target.suspect else target.extent
    noise_inputs = None if z is None else read(z, "/z")
    if noise_inputs:
        noise_inputs.drop_fill_values(None)

    data, gaussian = _standardised(runner, inputs, target, noise_inputs, counts)
    regression = Regression(runner, data, heavy_tails, schedule.tolerance)
    outcome = converge([regression], np.array([regression.count]), schedule, runner.watch)
    model = _in_units(runner, regression.state, data, inputs.extent, target.extent, (noise_inputs or inputs).extent)
    centre, width = engine.upload(inputs.extent[2:])
    model = model._replace(x_range=inputs.range(), inputs=Inputs(centre, width, gaussian))
    if noise_inputs:
        model = model._replace(z_range=noise_inputs.range(), z_centre=runner.to_device(noise_inputs.extent.centre))
    return model._replace(shape=_shape(runner, regression.state, data) if heavy_tails else None), outlier, outcome


def _require_rows(count: float, weighted: bool) -> None:
    if count < 3:
        remedy = "Send more, with weights that count rows (not ones that add up to 1)." if weighted else "Send more."
        raise refusal("degenerate_data", f"A level and its noise need at least 3 rows that have a y. {remedy}", "/y")
    if not count <= MOST_ROWS:
        reason = f"Weights count rows, and may add up to {MOST_ROWS:g}. Scale them down."
        raise refusal("out_of_range", reason, "/weights")


def _standardised(runner: Runner, x: Columns, y: Columns, z: Columns | None, counts: Array) -> tuple[Data, Gaussian]:
    """With the Gaussian over x."""
    engine, xp, table = runner.device, runner.device.xp, x.with_target(y)
    columns, known = table[:-1, :], None
    if x.has_gaps():
        gaps = Gaps(runner, columns.mT)
        known = gaps, gaussian_by_em(runner, columns.mT, counts, gaps)
        columns = gaps.filled(known[1]).mT
        table = xp.concat([columns, table[-1:, :]])
    sums = moments(runner, table.mT, counts)
    gaussian = known[1] if known else gaussian_from(runner, sums.total, sums.mean[:-1], sums.scatter[:-1, :-1])
    low, high, centre, width = (float(each[0]) for each in y.extent)
    floor = max((y.tallies[0].rounding_step() / width) ** 2 / 12, LEAST_NOISE)
    if z:
        features, ends = xp.where(xp.isnan(z.cells), 0.0, z.standardised()), None
    else:
        share = min(max(END_SHARE, END_ROWS / y.tallies[0].total), 0.5)
        inner = np.array([middle_quantile(y.tallies[0], each) for each in (share, 1 - share)])
        outer, features = np.array([low, high]), engine.fuse(softened)(columns)
        ends = np.stack([(outer - centre) / width, ((inner - outer) / width) ** 2 + floor])
    return Data(table.mT, counts, sums, features, ends, floor, known, sums.total * math.log(width)), gaussian


def _shape(runner: Runner, state: State, data: Data) -> Shape:
    """From each row's error and scale as they would be had it been left out, since new rows are."""
    xp, mean = runner.device.xp, state.mean
    pulls = 0.5 * xp.minimum(data.counts, 1.0) * (1 - state.factors * state.misfit)
    v = state.v - xp.clip(state.v_variances * pulls, -1.0, 1.0)
    squares, counts = xp.exp(xp.minimum(-v, _most_log_variance(runner, state, data))) + mean.variances, data.counts
    if mean.gap_variances is not None:
        # The more of a row's error its gaps account for, the less it says of the noise.
        counts, squares = counts * (squares / (squares + mean.gap_variances)) ** 2, squares + mean.gap_variances
    return Shape(*runner.device.upload(fit_shape(runner, mean.left_out / xp.sqrt(squares), counts)))


def _most_log_variance(runner: Runner, state: State, data: Data) -> float:
    """No noise is larger than the largest error."""
    return math.log(float(runner.device.xp.max(runner.device.xp.abs(state.mean.left_out))) ** 2 + data.floor)


def _in_units(runner: Runner, state: State, data: Data, x: Extent, y: Extent, z: Extent) -> Model:
    engine, xp, belief, width = runner.device, runner.device.xp, state.weights, float(y.width[0])
    log_variances, log_width, ends = -state.v, math.log(width), None
    most = min(float(xp.max(log_variances + 0.5 * state.v_variances)), _most_log_variance(runner, state, data))
    limits = np.array([min(float(xp.min(log_variances)), most), most]) + 2 * log_width
    if data.ends is not None:
        # The two powers become single values, and the other weights are believed given them.
        powers, rooms = belief.slopes[-2:], state.mean.features[:, -2:].mT
        least, most_room = xp.min(rooms, axis=1) + log_width, xp.max(rooms, axis=1) + log_width
        y_ends, own, blur = engine.upload([np.append(y.low, y.high), powers, data.ends[1] * width**2])
        ends, given = Ends(y_ends, own, least, most_room, blur), triangularised(runner, belief.root[::-1])[:1:-1, 2:]
        level = belief.level - float(powers @ (belief.centre[-2:] + log_width))
        belief = Linear(belief.centre[:-2], level, belief.level_variance, belief.slopes[:-2], given)
    weights = _rescaled(runner, state.mean.line, x, width, float(y.centre[0]))
    noise_weights = _rescaled(runner, belief, z, 1.0, -2 * log_width)
    return Model(weights, noise_weights, state.dof, ends=ends, log_variance_range=runner.to_device(limits))


def _rescaled(runner: Runner, belief: Linear, extent: Extent, factor: float, offset: float) -> Gaussian:
    """For the columns as they were sent, with the function times `factor` plus `offset`. The intercept is first."""
    gains, centre = factor / extent.width, extent.centre + extent.width * belief.centre
    level, variance = factor * belief.level + offset, factor**2 * belief.level_variance
    mean, span = Linear(centre, level, variance, gains * belief.slopes, gains[:, None] * belief.root).joint()
    mean, span = runner.device.upload([mean[None, :], span[None, ...]])
    return Gaussian(mean, Spanned(runner.device, span))
