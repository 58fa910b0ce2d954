"""The ways to do with one component fewer: merge two, or give up one. They are ranked from the summaries alone."""

import math
from collections.abc import Iterator

import numpy as np
from scipy.special import gammaln

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import take_items
from gaussnode.beliefs.summary import Summary, merge
from gaussnode.engines.protocol import Array
from gaussnode.models.mixture.background import WIDTH, Share, log_cauchy
from gaussnode.models.mixture.components import Components
from gaussnode.models.mixture.prior import Prior

# Among many components, each is ranked against only so many of its nearest.
NEIGHBOURS = 16
# Groups this many sds apart stay apart. The halves of a uniform cloud are 3.5 apart.
SEPARATED = 6.0
# Smaller groups look separated by chance, and must earn their place by the cost.
FEWEST_ROWS = 7.5
# A component with more than this share of the rows is no group of strays.
MOST_GIVEN_UP = 0.25


class Moves:
    """A move is a pair of components to merge. A component that is paired with itself is given up."""

    def __init__(
        self, runner: Runner, prior: Prior, summary: Summary, point_variance: Array, share: Share | None
    ) -> None:
        self.runner, self.engine, self.summary, self.share = runner, runner.device, summary, share
        self.components = Components(self.engine, prior, summary, point_variance)
        dof, inverse_scale = self.components.wishart
        self.counts, self.means, self.scatters, dof, scales = self.engine.download(
            [*summary, dof, inverse_scale.matrix()]
        )
        # As each component would predict a new row, which allows for how little of a wide covariance is known.
        predictive = 1 - (self.means.shape[1] - 1) / np.minimum(dof, prior.most_dof)
        self.covariances = scales / (dof * predictive)[:, None, None]

    def ranked(self, untried: bool = False) -> Array:
        """All moves (M, 2), by the evidence that they gain.

        That favours large components that overlap, even where both are needed. So for a move that will be made
        `untried`, the gain from no longer having to tell the two apart is left out.
        """
        engine, summary, components, pairs = self.engine, self.summary, self.components, _neighbours(self.means)
        if not len(pairs):
            return pairs

        def of_pairs(first: Array, second: Array) -> Results:
            both = merge(engine, take_items(engine, summary, first), take_items(engine, summary, second))
            return {"evidence": Components(engine, components.prior, both, components.point_variance).log_evidence()}

        together = self.runner.map(of_pairs, engine.upload(list(pairs.T.copy())), self.means.shape[1] ** 2)["evidence"]
        apart = self.runner.to_host(components.log_evidence())
        gains = self.runner.to_host(together) - apart[pairs].sum(axis=1)
        if untried:
            counts = self.counts[pairs]
            gains += (counts * np.log(counts / counts.sum(axis=1, keepdims=True))).sum(axis=1)
        if self.share:
            small = np.flatnonzero(self.counts < MOST_GIVEN_UP * self.counts.sum())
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
        engine, others = self.engine, np.delete(np.arange(len(self.counts)), move)
        first, second, rest = (
            take_items(engine, self.summary, each) for each in engine.upload([move[:1], move[1:], others])
        )
        if move[0] == move[1]:
            return rest
        return Summary(*map(engine.xp.concat, zip(merge(engine, first, second), rest, strict=True)))

    def _as_background(self, share: Share) -> Array:
        """A lower bound on the evidence of each component's rows in the background, by Jensen's inequality."""
        counts, dimension, total = self.counts, self.means.shape[1], self.counts.sum()
        distances = ((self.means**2).sum(axis=1) + self.scatters.trace(0, 1, 2) / counts) / WIDTH**2
        seen, distances = self.engine.upload([np.array([float(dimension)]), distances])
        densities = self.runner.to_host(log_cauchy(self.engine, seen, distances, dimension * math.log(WIDTH)))
        shares = [Share(share.strays + count, total - count).log_evidence() - share.log_evidence() for count in counts]
        result: Array = counts * densities + shares + gammaln(total) - gammaln(total - counts + 1e-9)
        return result

    def _are_separated(self, first: int, second: int) -> bool:
        """Along Fisher's discriminant, less the distance that chance puts between the means of so few rows."""
        pair, dimension = [first, second], self.means.shape[1]
        counts, gap = self.counts[pair], self.means[first] - self.means[second]
        direction = np.linalg.solve(self.covariances[pair].sum(axis=0), gap)
        believed, observed = (each[pair] @ direction @ direction for each in (self.covariances, self.scatters))
        distance = gap @ direction / np.sqrt(np.maximum(believed, observed / counts)).mean()
        return bool(distance**2 - 2 * dimension * (1 / counts).sum() > SEPARATED**2)


def _neighbours(means: Array) -> Array:
    distances = (means * means).sum(axis=1) - 2 * means @ means.T
    nearest = np.argsort(distances, axis=1)[:, : NEIGHBOURS + 1]
    pairs = np.sort([np.arange(len(means)).repeat(nearest.shape[1]), nearest.reshape(-1)], axis=0).T
    return np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0)
