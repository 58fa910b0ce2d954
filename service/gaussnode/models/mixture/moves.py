"""The ways to do with one component fewer: merge two, or give up one. They are ranked from the summaries alone."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.special import gammaln

from gaussnode.batching.blocks import Runner
from gaussnode.beliefs.summary import Summary
from gaussnode.engines.protocol import Array
from gaussnode.models.host import host_of
from gaussnode.models.mixture.background import Share, log_standard_density
from gaussnode.models.mixture.components import Components, merged
from gaussnode.models.mixture.prior import Prior

# Among many components, each is ranked against only so many of its nearest.
NEIGHBOURS = 16
# Groups this many sds apart stay apart. The halves of a uniform cloud are 3.5 apart.
SEPARATED = 6.0
# Smaller groups look separated by chance, and must earn their place by the cost.
FEWEST_ROWS = 7.5
# A component with more than this share of the rows is no group of strays.
MOST_GIVEN_UP = 0.25
# Pairs are ranked in blocks whose covariances have about this many numbers.
BLOCK_NUMBERS = 2**17


class Moves:
    """A move is a pair of components to merge. A component that is paired with itself is given up."""

    def __init__(
        self, runner: Runner, prior: Prior, summary: Summary, point_variance: Array, share: Share | None
    ) -> None:
        self.runner, self.summary, self.share = runner, summary, share
        self.counts, self.means, self.scatters = summary
        self.components = Components(host_of(runner.device), prior, summary, point_variance)
        # As each component would predict a new row, which allows for how little of a wide covariance is known.
        predictive = 1 - (self.means.shape[1] - 1) / np.minimum(prior.dof + self.counts, prior.most_dof)
        self.covariances = self.components.covariance / predictive[:, None, None]

    def ranked(self, untried: bool = False) -> Array:
        """All moves (M, 2), by the evidence that they gain.

        That favours large components that overlap, even where both are needed. So for a move that will be made
        `untried`, the gain from no longer having to tell the two apart is left out.
        """
        components, (first, second) = self.components, _neighbours(self.means)
        pairs, step = np.array([first, second]).T, max(BLOCK_NUMBERS // self.scatters[0].size, 1)
        if not len(pairs):
            return pairs

        def together(start: int) -> Array:
            both = merged(self.summary, first[start : start + step], second[start : start + step])
            return Components(components.host, components.prior, both, components.point_variance).log_evidence()

        blocks = self.runner.in_threads([partial(together, start) for start in range(0, len(pairs), step)])
        apart = components.log_evidence()
        gains = np.concatenate([*blocks]) - apart[first] - apart[second]
        if untried:
            counts = self.counts[pairs]
            gains += (counts * np.log(counts / counts.sum(axis=1, keepdims=True))).sum(axis=1)
        if self.share and len(small := np.flatnonzero(self.counts < MOST_GIVEN_UP * self.counts.sum())):
            gains = np.concatenate([gains, (self._as_background(self.share) - apart)[small]])
            pairs = np.concatenate([pairs, small.repeat(2).reshape(-1, 2)])
        return pairs[np.argsort(-gains, kind="stable")]

    def allowed(self, moves: Array) -> Iterator[Array]:
        """Those that lose no separated cluster.

        In many columns the cost would: a cluster pays for every coordinate of its mean, but gains along only one line.
        """
        for move in moves:
            first, second = move
            others = [second] if first != second else [each for each in range(len(self.counts)) if each != first]
            if self.counts[move].min() < FEWEST_ROWS or not all(self._are_separated(first, each) for each in others):
                yield move

    def after(self, move: Array) -> Summary:
        first, second = move.tolist()
        others = [each for each in range(len(self.counts)) if each not in (first, second)]
        rest = [each.take(others, axis=0) for each in self.summary]
        if first == second:
            return Summary(*rest)
        both = merged(self.summary, np.array([first]), np.array([second]))
        return Summary(*map(np.concatenate, zip(both, rest, strict=True)))

    def _as_background(self, share: Share) -> Array:
        """A lower bound on the evidence of each component's rows in the background, by Jensen's inequality."""
        counts, dimension, total = self.counts, self.means.shape[1], self.counts.sum()
        densities = log_standard_density(dimension, (self.means**2).sum(axis=1) + self.scatters.trace(0, 1, 2) / counts)
        shares = [Share(share.strays + count, total - count).log_evidence() for count in counts.tolist()]
        result: Array = counts * densities + shares - share.log_evidence()
        result += gammaln(total) - gammaln(total - counts + 1e-9)
        return result

    def _are_separated(self, first: int, second: int) -> bool:
        """Along Fisher's discriminant, less the distance that chance puts between the means of so few rows."""
        (n, m), own, other = self.counts[[first, second]], self.covariances[first], self.covariances[second]
        gap = self.means[first] - self.means[second]
        try:
            direction = np.linalg.solve(own + other, gap)
        except np.linalg.LinAlgError:
            # Both are flat to rounding in one direction, so the cost must judge them.
            return False
        sds = sum(
            np.sqrt(max(direction @ believed @ direction, direction @ scatter @ direction / count))
            for believed, scatter, count in ((own, self.scatters[first], n), (other, self.scatters[second], m))
        )
        return bool((2 * (gap @ direction) / sds) ** 2 - 2 * len(gap) * (1 / n + 1 / m) > SEPARATED**2)


def _neighbours(means: Array) -> tuple[Array, ...]:
    """The first and the second of each pair."""
    order = np.arange(len(means))
    near = order[:, None] < order
    if len(means) > NEIGHBOURS + 1:
        distances = (means * means).sum(axis=1) - 2 * means @ means.T
        nearest = np.zeros(near.shape, bool)
        nearest[order[:, None], np.argsort(distances, axis=1)[:, : NEIGHBOURS + 1]] = True
        near &= nearest | nearest.T
    return np.divmod(np.flatnonzero(near), len(means))
