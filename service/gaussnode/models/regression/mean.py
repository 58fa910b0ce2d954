"""The steps of a regression's mean: towards the most precise line, but never far from least squares.

The two agree if the truth is a line and the noise is symmetric. If it is not a line, the quiet rows would pull the
fit away from all the others. If the noise is skewed, weights that discount its long tail would find the mode.
"""

import math
from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.engines.protocol import Array, Namespace, fusable
from gaussnode.models.regression import noise
from gaussnode.models.regression.inputs import Gaps
from gaussnode.models.regression.line import Ridge, left_out, ridge, sandwich
from gaussnode.models.regression.rows import Linear, Moments, divergence_of, moments, triangularised

# A row's weight is its precision plus a share of its weight in least squares: the first of these that is safe.
SHARES = (0.0, *(4.0**power for power in range(-1, 7)))
# A line is safe within so many standard errors of least squares, as in Hausman's test (1978), if it also raises the
# squared error by less than this share of the leave-one-out one.
MOST_ERRORS, MOST_LOSS = 2.0, 0.2
# Where the truth is no line, the average residual may be this share of the way from y's mean to its nearer end.
MOST_BIAS = 0.02
# No row is taken to be quieter than this share of the mean squared residual, lest the others be lost in rounding.
QUIETEST = 1e-10
# A residual this many scales from the middle is in a tail, and tails differ if their counts do by so many sds.
TAIL_SCALES, SKEW_SDS = 2.5, 3.0
# The most rounds in which least squares learns how little to trust the rows with gaps.
GAP_ROUNDS = 12
# A step that would gain less than this, in nats, is within the error of the estimate.
LEAST_GAIN = 0.5
# A small fit goes on to this gain for each row, since its line's covariance matters and is slower to settle.
LEAST_ROW_GAIN = 2e-4


class Data(NamedTuple):
    """Standardised, and with every gap filled."""

    table: Array
    """(N, P + 1), with y last."""
    counts: Array
    sums: Moments
    """Of the table's rows, by their counts."""
    features: Array
    """(Q, N): what the noise depends on, apart from the `ends`."""
    ends: Array | None
    """On the host: the least and the greatest y, and the variance that blurs each."""
    floor: float
    """The variance of y's rounding."""
    gaps: tuple[Gaps, Gaussian] | None
    jacobian: float
    """What standardising y took off the cost."""


class Mean(NamedTuple):
    """The belief about the line, its KL from the prior, and what it implies for each row."""

    line: Linear
    divergence: float
    residuals: Array
    left_out: Array
    variances: Array
    gap_variances: Array | None
    features: Array


@fusable
def weighing(
    xp: Namespace,
    residual: Array,
    noise_variance: Array,
    factor: Array,
    gap_variance: Array,
    count: Array,
    least: Array,
) -> tuple[Array, Array, Array, Array]:
    """A row's precision, that of all its copies, the square that is expected of its residual, and that in sds."""
    precision, expected = 1 / (noise_variance / factor + gap_variance + least), noise_variance + gap_variance
    return precision, precision * count, expected, residual / xp.sqrt(expected)


class MeanSteps:
    def __init__(self, runner: Runner, data: Data) -> None:
        self.runner, self.engine, self.data, xp = runner, runner.device, data, runner.device.xp
        self.x, self.y, self.count = data.table[:, :-1], data.table[:, -1], data.sums.total
        self.base: Array = xp.ones(1)
        self.plain = ridge(data.sums, self.count)
        for _ in range(GAP_ROUNDS if data.gaps else 0):
            before = self.plain.sums.total
            self._discount_gaps()
            if self.plain.sums.total > 0.999 * before:
                break
        self.first = first = self._belief(self.plain, self.plain.line, self.base, self.plain.dispersion / self.base)
        counts = self.base * data.counts
        self.mean_square = float(counts @ first.residuals**2) / self.count + data.floor
        left_out_error = float(counts @ first.left_out**2) + self.count * data.floor
        self.allowance = min(MOST_ERRORS**2 * float(counts @ first.variances), MOST_LOSS * left_out_error)
        average = self.plain.line.level
        self.most_bias = MOST_BIAS * min(average - float(xp.min(self.y)), float(xp.max(self.y)) - average)

    def _discount_gaps(self) -> None:
        """Least squares weights a row by the share of its error that is noise, and not what its gaps hide."""
        line, counts = self.plain.line, self.base**2 * self.data.counts
        squares = (self.y - line.values(self.runner, self.x)) ** 2
        variance = float(counts @ squares) / float(self.engine.xp.sum(counts)) + self.data.floor
        self.base = variance / (variance + self._gap_variances(line))
        self.plain = ridge(moments(self.runner, self.data.table, self.base * self.data.counts), self.count)

    def _gap_variances(self, line: Linear) -> Array:
        assert self.data.gaps is not None
        gaps, gaussian = self.data.gaps
        return gaps.variances(gaussian, self.runner.to_device(line.slopes))

    def step(self, now: Mean, noise_variances: Array, factors: Array, dof: float | None) -> Mean | None:
        """Given each row's noise, and the factor by which heavy tails multiply its precision. None is no move."""
        xp, counts = self.engine.xp, self.data.counts
        gaps = xp.zeros(1) if now.gap_variances is None else now.gap_variances
        rows = (now.residuals, noise_variances, factors, gaps, counts, xp.full(1, QUIETEST * self.mean_square))
        precisions, weights, expected, errors = self.engine.fuse(weighing)(*rows)
        sums = moments(self.runner, self.data.table, weights)
        if skew := self._skew(errors, factors * counts):
            pulls = xp.stack([weights, counts * self.base / self.mean_square]) * xp.sqrt(expected)
            totals, crossed = self.engine.download([xp.sum(pulls, axis=1), pulls @ self.x])
        for share in SHARES:
            fit = ridge(sums.plus(self.plain.sums, share / self.mean_square), self.count)
            line, lift = fit.line, None
            if skew:
                lift = self._lift(fit, float(totals @ (1, share)), (1, share) @ crossed)
                excess, allowed = self._excess(line), self.most_bias if share else 0.0
                length = skew * (excess - min(max(excess, -allowed), allowed))
                line = line._replace(level=line.level + length * lift[0], slopes=line.slopes + length * lift[1:])
                lift *= skew * math.sqrt(self.mean_square / self.count) * (not share)
            if _distance(line, self.plain.line, self.plain) <= self.allowance:
                break
        else:
            return None
        least_gain = min(LEAST_GAIN, LEAST_ROW_GAIN * self.count)
        if now is not self.first and _distance(line, now.line, fit) < 2 * least_gain * fit.dispersion:
            return None
        # Student t weights fall as a residual grows, so the line is less firmly held than they suggest.
        stretch = 1.0 if dof is None else (dof + 3) / (dof + 1)
        return self._belief(fit, line, precisions + self.base * (share / self.mean_square), expected, stretch, lift)

    def _belief(
        self,
        fit: Ridge,
        line: Linear,
        weights: Array,
        expected: Array,
        stretch: float = 1.0,
        lift: Array | None = None,
    ) -> Mean:
        """Each copy of a row had these `weights`, and its residual² is `expected`. `lift` is one more sd of error."""
        runner, engine, data = self.runner, self.engine, self.data
        fitted = line.values(runner, self.x)
        residuals = self.y - fitted
        of_ridge = fit.line._replace(root=triangularised(runner, fit.line.root)).variances(runner, self.x)
        errors, pulls = engine.fuse(left_out)(residuals, of_ridge, weights, data.counts, expected + data.floor)
        line = sandwich(runner, fit, line, self.x, pulls, stretch)
        if lift is not None:
            root = triangularised(runner, np.column_stack([line.root, lift[1:]]))
            line = line._replace(level_variance=line.level_variance + lift[0] ** 2, root=root)
        variances, features = line.variances(runner, self.x), data.features
        if data.ends is not None:
            (low, high), blurs = data.ends.tolist()
            rooms = zip((fitted - low, high - fitted), blurs, strict=True)
            logs = [engine.fuse(noise.log_room)(room, variances + blur)[None, :] for room, blur in rooms]
            features = engine.xp.concat([features, *logs])
        gap_variances = self._gap_variances(line) if data.gaps else None
        divergence = divergence_of(runner, line, fit.slope_variances())
        return Mean(line, divergence, residuals, errors, variances, gap_variances, features.mT)

    def _excess(self, line: Linear) -> float:
        """The average residual."""
        return self.plain.line.level - line.at(self.plain.line.centre)

    def _lift(self, fit: Ridge, pull: float, pull_on_x: Array) -> Array:
        """The mean lies beyond the mode by a multiple of each row's scale. This is that line, with an average of 1."""
        line = fit.line
        level, slopes = pull / fit.sums.total, line.root @ ((pull_on_x - pull * line.centre) @ line.root)
        average = level + slopes @ (self.plain.line.centre - line.centre)
        return np.append(level, slopes) / average if average > 0.5 * level else np.append(1.0, 0 * slopes)

    def _skew(self, errors: Array, weights: Array) -> float:
        """From 0, if the two tails hold about equally many rows, to 1, if they clearly differ or one is empty."""
        xp, counts = self.engine.xp, self.data.counts
        middle = float(weights @ errors) / float(xp.sum(weights))
        below, above = (
            float(xp.sum(counts[side])) for side in (errors < middle - TAIL_SCALES, errors > middle + TAIL_SCALES)
        )
        both = below + above + 1
        return min(1.0, max(0.0, 2 * (abs(above - below) + 1) / min(both, SKEW_SDS * math.sqrt(both)) - 1))


def _distance(line: Linear, other: Linear, fit: Ridge) -> float:
    """The weighted sum of the squared differences between two lines, over the rows of a `fit`."""
    turn, centre = line.slopes - other.slopes, fit.line.centre
    return float(turn @ fit.sums.scatter[:-1, :-1] @ turn + fit.sums.total * (line.at(centre) - other.at(centre)) ** 2)
