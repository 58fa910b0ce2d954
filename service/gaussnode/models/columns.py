"""What one column shows by itself: its quantiles, its rounding step, and which of its values stand for "missing"."""

from itertools import product
from typing import NamedTuple

from gaussnode.engines.arrays import all_true
from gaussnode.engines.protocol import Array, Engine

# Values closer than this share of their size are one reading, computed in two ways.
SAME_READING = 1e-15
# A column is taken to have at most this many different fill values at each end, such as −999 and −9999.
MOST_FILL_VALUES = 3
# Counts such as 0, 1 and 3 have wide gaps too. A fill value is more than this many typical gaps from the rest.
LEAST_FILL_GAPS = 10
# The median gap is that of about this many, evenly spread.
SAMPLED_GAPS = 2048
# The numbers of values that might be cut from the low end and from the high end, the most first.
_CUTS = sorted(product(range(MOST_FILL_VALUES + 1), repeat=2), key=sum, reverse=True)[:-1]


class Tally(NamedTuple):
    """The M distinct values of a column, ascending, and for each the count of the rows at or below it.

    A column of nulls has M = 0, and only `total`, `without_fill_values` and `rounding_step` may be asked of it.
    """

    engine: Engine
    values: Array
    cumulative: Array

    @property
    def total(self) -> float:
        return float(self.cumulative[-1]) if self.values.shape[0] else 0.0

    def counts(self) -> Array:
        xp = self.engine.xp
        return self.cumulative - xp.concat([xp.zeros(1), self.cumulative[:-1]])

    def bounds(self) -> tuple[float, float]:
        """A range that holds every row, allowing for the last digits in which equal readings differ."""
        low, high = float(self.values[0]), float(self.values[-1])
        return low - 1e3 * SAME_READING * abs(low), high

    def position(self, share: float) -> int:
        """Of the least value with at least this share of the rows at or below it."""
        found = self.engine.xp.searchsorted(self.cumulative, share * self.cumulative[-1:])
        return min(int(found[0]), self.values.shape[0] - 1)

    def quantile(self, share: float) -> float:
        return float(self.values[self.position(share)])

    def median_gap(self) -> float:
        """Between neighbouring distinct values; 0 if there are fewer than two."""
        if (size := self.values.shape[0]) < 2:
            return 0.0
        stride = 1 + size // SAMPLED_GAPS
        gaps = self.engine.xp.sort(self.values[1::stride] - self.values[:-1:stride])
        return float(gaps[(gaps.shape[0] - 1) // 2])

    def rounding_step(self) -> float:
        """The step δ to which the values were rounded, or 0 if no repeats show one. Rounding adds a variance δ²/12.

        It is the median gap if most values repeat. The log returns of a price on a tick repeat only at 0, so it
        is at least the gap on both sides of the commonest value. Take fill values out first.
        """
        if (size := self.values.shape[0]) < 2:
            return 0.0
        step, counts = self.median_gap() if size <= self.total / 2 else 0.0, self.counts()
        commonest = int(self.engine.xp.argmax(counts))
        if 0 < commonest < size - 1 and float(counts[commonest]) >= 3:
            below, at, above = (float(self.values[commonest + offset]) for offset in (-1, 0, 1))
            step = max(step, min(at - below, above - at))
        return step

    def without_fill_values(self, most_share: float) -> "Tally":
        """Less the fill values, such as −9999 or 1e37: those outside the result's `bounds`.

        They are the few distinct values at either end that lie further from all the rest than the rest's whole
        span, in at most `most_share` of the rows. A lone extreme of a very long tail looks the same.
        """
        if (size := self.values.shape[0]) < 3:
            return self
        ends = min(MOST_FILL_VALUES + 2, size)
        value = {at: float(self.values[at]) for at in (*range(ends), *range(size - ends, size))}
        # A fill value's gap is wider than the span that is left, and so than the narrowest that could be.
        narrowest = value[size - ends + 1] - value[ends - 2]
        if all(value[at + 1] - value[at] <= narrowest for at in value if at + 1 in value):
            return self
        upto = {at: float(self.cumulative[at]) for at in value}
        for low, high in _CUTS:
            if (last := size - 1 - high) <= low:
                continue
            least_gap = (value[last] - value[low]) * max(1, LEAST_FILL_GAPS / (last - low))
            gaps = [value[low] - value[low - 1]] if low else []
            gaps += [value[last + 1] - value[last]] if high else []
            before = upto[low - 1] if low else 0.0
            if min(gaps) > least_gap and upto[last] - before >= (1 - most_share) * upto[size - 1]:
                return Tally(self.engine, self.values[low : last + 1], self.cumulative[low : last + 1] - before)
        return self


def tally(engine: Engine, column: Array, weights: Array | None = None) -> Tally:
    """Of a column (N) in which NaN is missing. A row of weight 2 counts as two, and one of weight 0 as none."""
    xp = engine.xp
    if weights is None:
        ordered = xp.sort(column)[: column.shape[0] - int(xp.count_nonzero(xp.isnan(column)))]
        cumulative = xp.arange(1.0, ordered.shape[0] + 1.0)
    else:
        kept = ~xp.isnan(column) & (weights > 0)
        order = xp.argsort(column[kept])
        ordered, cumulative = xp.take(column[kept], order), xp.cumulative_sum(xp.take(weights[kept], order))
    if not ordered.shape[0]:
        return Tally(engine, ordered, cumulative)
    differs = ordered[1:] - ordered[:-1] > SAME_READING * xp.abs(ordered[1:])
    if all_true(engine, differs):
        return Tally(engine, ordered, cumulative)
    last_of_value = xp.concat([differs, xp.ones(1, dtype=xp.bool)])
    return Tally(engine, ordered[last_of_value], cumulative[last_of_value])
