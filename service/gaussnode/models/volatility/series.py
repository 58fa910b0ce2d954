"""Making a series ready for a volatility fit. Repeated values would drive its precision to infinity."""

from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.engines.protocol import Array
from gaussnode.errors import Place, refusal
from gaussnode.models.scaling import grain_of, scaling_of

STUCK_RUN, STUCK_RUN_IF_ROUNDED = 5, 20
FEWEST_VALUES = 3
# Added to each squared residual, as a share of the variance, where the data is not rounded.
LEAST_NOISE = 1e-18


class Series(NamedTuple):
    """Standardised, (B, T), with 0 in each gap. The other fields are (B)."""

    y: Array
    seen: Array
    """1 for a value and 0 for a gap."""
    observations: Array
    rounding_variance: Array
    centre: Array
    scale: Array


def prepare(runner: Runner, y: Array, stuck_run_length: int | None, place: Place) -> tuple[Series, Array]:
    """One series (T) as a batch of one, and where a value was taken as a gap."""
    present = ~np.isnan(y)
    values = y[present]
    ignored = np.zeros(len(y), bool)
    if len(values) >= FEWEST_VALUES:
        ignored[present] = _suspect(values, stuck_run_length)
    seen = present & ~ignored
    values = y[seen]
    if len(values) < FEWEST_VALUES or values.min() == values.max():
        reason = (
            f"Of {len(y)} steps, {len(y) - present.sum()} are gaps and {ignored.sum()} are stuck on one value. "
            f"A fit needs at least {FEWEST_VALUES} others that are not all equal. In a batch, each row is a series."
        )
        raise refusal("degenerate_data", reason, place.pointer)
    centre, scale, _ = scaling_of(runner, values[:, None], None, place)
    standard = np.where(seen, (y - centre) / scale, 0.0)
    rounding = max(grain_of(runner.device, standard[seen], len(values)).rounding_variance, LEAST_NOISE)
    count = np.array([len(values)], float)
    return Series(standard[None], seen[None] * 1.0, count, np.array([rounding]), centre, scale), ignored[None]


def _suspect(values: Array, stuck_run_length: int | None) -> Array:
    starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
    lengths = np.diff(starts, append=len(values))
    # Counting a run once keeps a long stuck stretch from passing for rounded data, or for a common value.
    distinct, runs = np.unique(values[starts], return_counts=True)
    rounded = len(distinct) <= len(starts) / 2
    stuck = lengths >= (stuck_run_length or (STUCK_RUN_IF_ROUNDED if rounded else STUCK_RUN))
    return np.repeat(stuck | np.isin(values[starts], distinct[_far_commoner(runs)]), lengths)


def _far_commoner(counts: Array) -> Array:
    """Which of the sorted distinct values stand far above their neighbours, as holiday zeros do."""
    padded = np.pad(counts, 2)
    beside, beyond = np.maximum(padded[1:-3], padded[3:-1]), np.maximum(padded[:-4], padded[4:])
    # Where the counts go on falling steeply, this is only the peak of coarsely rounded data.
    result: Array = (counts > 2 * beside + 3 * np.sqrt(beside)) & (2 * beyond >= beside)
    return result
