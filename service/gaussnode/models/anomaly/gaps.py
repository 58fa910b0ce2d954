"""Telling a clump of outliers from a heavy tail, by the gap that lies before it. This runs on the host."""

import math

import numpy as np
from scipy.special import fdtrc

from gaussnode.engines.protocol import Array

# A smooth tail shows a gap at rank i by chance with this probability, over i.
SIGNIFICANCE = 0.003
# A gap is compared with as many spacings below it as its rank, within these bounds. Further down lies the bulk, whose
# spacings are so much closer that any stretch of a long tail would pass for a gap.
NEIGHBOURS = (20, 40)
FEWEST_NEIGHBOURS = 5


def outlier_threshold(sizes: Array, most: int, least_ratio: float, least_size: float = 0.0) -> float:
    """The size above which up to `most` of these `sizes` stand apart from the rest; infinite if none do.

    A gap counts if its ends differ by `least_ratio`, and the sizes above it exceed `least_size`. NaN is skipped.
    """
    logs, threshold = np.log(np.sort(sizes[sizes > 0])[::-1]), math.inf
    most = min(most, int(np.count_nonzero(sizes > least_size)))
    while above := _clearest_gap(logs, most, math.log(least_ratio)):
        threshold = math.exp(0.5 * (logs[above - 1] + logs[above]))
        logs, most = logs[above:], most - above
    return threshold


def _clearest_gap(logs: Array, most: int, least_width: float) -> int:
    """How many of these descending logs lie above their most significant gap; 0 if there is none.

    In a smooth tail the spacings i·ln(sᵢ/sᵢ₊₁) are independent and exponential, with a mean that changes slowly
    (Rényi 1953; Hill 1975). So the mean of a few, over the mean of those below them, has an F distribution.
    """
    ranks = np.arange(1, min(most, len(logs) // 2, len(logs) - 1 - FEWEST_NEIGHBOURS) + 1)
    # A large clump leaves a few rows in its gap, so a gap may span several spacings.
    spans = np.maximum(np.sqrt(ranks) / 2 + 0.5, 1).astype(int)
    tops = ranks - 1 - spans // 2
    wide = logs[tops] - logs[tops + spans] > least_width
    if not wide.any():
        return 0
    ranks, tops, ends = ranks[wide], tops[wide], (tops + spans)[wide]
    spacings = logs[:-1] - logs[1:]
    sums = np.concatenate([[0.0], np.cumsum(np.arange(1, len(logs)) * spacings)])
    below = np.minimum(ranks.clip(*NEIGHBOURS), len(spacings) - ends)
    ratios = (sums[ends] - sums[tops]) / (ends - tops) / ((sums[ends + below] - sums[ends]) / below + 1e-300)
    chances = ranks * fdtrc(2 * (ends - tops), 2 * below, ratios)
    best = np.lexsort((-ratios, chances))[0]
    above = int(tops[best] + spacings[tops[best] : ends[best]].argmax()) + 1
    return above if chances[best] < SIGNIFICANCE and above <= most else 0
