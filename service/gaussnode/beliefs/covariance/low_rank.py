"""WWᵀ + diag(v), for a factor W (B, D, R) with R ≪ D: x = Wz + noise, for a standard normal z of R numbers.

Distances, solves, determinants and divergences take time and memory linear in D. The rest is that of a full matrix.
"""

import math

from gaussnode.batching.items import redone, take_items
from gaussnode.beliefs.covariance.base import row_norms, triangularised
from gaussnode.beliefs.covariance.dense import Dense, Factored
from gaussnode.beliefs.covariance.semidefinite import ROOT_ROUNDING
from gaussnode.beliefs.lazy import once
from gaussnode.engines.arrays import all_true, any_true, common_batch, joined, nonzero_or_one, with_batch
from gaussnode.engines.linear import diagonal_matrix, matvec, on_vectors, weighted_gram
from gaussnode.engines.protocol import Array, Engine, Norms

# Woodbury's identity subtracts. Up to this ratio of a term to what is left of it, twelve digits are kept.
MOST_CANCELLATION = 1e4
# With the sharpness |Wᵢ|²/vᵢ of all the coordinates adding up to less, ten are kept, and none is looked for.
TOTAL_SHARPNESS = 1e6
# Each round of `_Sharp` takes out up to R coordinates. One is enough unless several scales of variance meet.
MOST_ROUNDS = 4
# Below this share of its terms, a divergence has fewer than seven digits left.
NEARLY_EQUAL = 1e-8
# Up to this many rows, a batch of factors is multiplied faster across its items than along each one.
SHORT_FACTOR = 64
# Gauss-Legendre on [0, 1].
_NODES = ((0.5 - 0.15**0.5, 5 / 18), (0.5, 8 / 18), (0.5 + 0.15**0.5, 5 / 18))


class LowRank(Factored):
    """By Woodbury's identity, through the precision of z given x, C = I + WᵀV⁻¹W, where V = diag(v)."""

    def __init__(self, engine: Engine, factor: Array, variance: Array) -> None:
        self.engine, self.factor, self.variance, (_, self.dimension, self.rank) = engine, factor, variance, factor.shape
        self.batch = common_batch(factor, variance)

    @once
    def root(self) -> Array:
        own = diagonal_matrix(self.engine, self.engine.xp.sqrt(self.variance))
        return triangularised(self.engine, joined(self.engine, [self.factor, own], 2))

    def diagonal(self) -> Array:
        return self.engine.dot(self.factor, self.factor) + self.variance

    def is_singular(self) -> Array:
        """(B). Nothing else means anything for those items."""
        return with_batch(self.engine, self.engine.xp.any(self.variance == 0, axis=-1), self.batch)

    @once
    def weights(self) -> Array:
        """1/v, as (B, D, 1)."""
        result: Array = 1 / self.variance[:, :, None]
        return result

    def weighted_gram(self, weights: Array) -> Array:
        """Wᵀ diag(`weights`) W."""
        if self.dimension <= SHORT_FACTOR:
            return weighted_gram(self.engine, self.factor.mT, weights[:, None, :])
        return self.engine.centred_sums(self.factor, self.engine.xp.zeros((1, self.rank)), weights, True).second

    @once
    def capacitance_entries(self) -> Array:
        return self.weighted_gram(self.weights()[:, :, 0]) + self.engine.xp.eye(self.rank)

    @once
    def capacitance(self) -> Factored:
        """C."""
        engine, xp, plain = self.engine, self.engine.xp, Dense(self.engine, self.capacitance_entries())

        def by_qr(factor: Array, weights: Array) -> tuple[Array]:
            span = joined(engine, [(factor * xp.sqrt(weights)).mT, xp.eye(self.rank)[None, ...]], 2)
            return (triangularised(engine, span),)

        cancelled = ~xp.all(plain.unexplained() * MOST_CANCELLATION > 1, axis=-1)
        return Factored(engine, redone(engine, cancelled, (plain.root(),), by_qr, self.factor, self.weights())[0])

    @once
    def half_log_det(self) -> Array:
        xp = self.engine.xp
        return 0.5 * xp.sum(xp.log(self.variance), axis=-1) + self.capacitance().half_log_det()

    def likeliest(self, columns: Array) -> tuple[Array, Array]:
        """The noise (B, D, n) and the z (B, R, n) that best explain each column."""
        engine, capacitance = self.engine, self.capacitance()
        pull = engine.matmul(self.factor.mT, columns * self.weights())
        z = capacitance.inverse.colour_columns(capacitance.whiten_columns(pull))
        return columns - engine.matmul(self.factor, z), z

    def squares(self, columns: Array) -> Array:
        """The squared distances (B, n), as sums in which nothing cancels."""
        engine, (noise, z) = self.engine, self.likeliest(columns)
        result: Array = engine.dot((noise * self.weights()).mT, noise.mT) + engine.dot(z.mT, z.mT)
        return result

    def quick_squares(self, columns: Array) -> Array:
        """dᵀV⁻¹d − |L⁻¹WᵀV⁻¹d|² for C = LLᵀ, which is half the work. Where that cancels, `squares`."""
        engine, weighted = self.engine, columns * self.weights()
        explained = self.capacitance().whiten_columns(engine.matmul(self.factor.mT, weighted))
        whole = engine.dot(weighted.mT, columns.mT)
        left = whole - engine.dot(explained.mT, explained.mT)
        sound = left * MOST_CANCELLATION >= whole
        return left if all_true(engine, sound) else engine.xp.where(sound, left, self.squares(columns))

    def solve_columns(self, columns: Array) -> Array:
        result: Array = self.likeliest(columns)[0] * self.weights()
        return result

    @once
    def inverse_diagonal(self) -> Array:
        explained, weights = self.capacitance().whiten_columns(self.factor.mT).mT, self.weights()[:, :, 0]
        result: Array = (1 - self.engine.dot(explained, explained) * weights) * weights
        return result

    def diagonal_trace(self, variance: Array) -> Array:
        """tr(Σ⁻¹ diag(`variance`)), with no need of the whole `inverse_diagonal`."""
        xp, ratios = self.engine.xp, variance * self.weights()[:, :, 0]
        explained = self.weighted_gram(ratios * self.weights()[:, :, 0]) * self.capacitance().inverse_matrix()
        return xp.sum(ratios, axis=-1) - xp.sum(explained, axis=(1, 2))

    def whitened_norms(self, points: int) -> Norms | None:
        return None

    def distance_squared(self, vectors: Array) -> Array:
        xp, squares = self.engine.xp, lambda columns: self.quick_squares(columns)[:, None, :]
        squared = on_vectors(self.engine, squares, self.batch, vectors)[..., 0]
        # Finite inputs give NaN only by way of an overflow.
        return xp.where(xp.isnan(squared), math.inf, squared)

    def solve(self, vectors: Array) -> Array:
        return on_vectors(self.engine, self.solve_columns, self.batch, vectors)

    def multiply(self, vectors: Array) -> Array:
        engine = self.engine
        result: Array = matvec(engine, self.factor, matvec(engine, self.factor.mT, vectors)) + self.variance * vectors
        return result

    def inverse_scales(self) -> Array:
        return self.engine.xp.sqrt(self.inverse_diagonal())

    def take(self, items: Array) -> "LowRank":
        engine = self.engine
        return self if self.batch == 1 else low_rank(engine, *take_items(engine, (self.factor, self.variance), items))

    def without(self, missing: Array) -> "LowRank":
        xp = self.engine.xp
        factor = self.factor * xp.astype(~missing, xp.float64)[:, :, None]
        return low_rank(self.engine, factor, xp.where(missing, 1.0, self.variance))


class _Sharp(LowRank):
    """For a *sharp* coordinate, whose own variance is tiny or 0, the identity would cancel or divide by 0.

    So the sharpest R are factorised in full: with z they have the factor [[A, 0], [G, P]]. Given them, z has the root
    P, and so the other coordinates are low-rank again. An item with fewer has the identity in the places left over.
    """

    def __init__(self, plain: LowRank, sharpness: Array, rounds: int) -> None:
        super().__init__(plain.engine, plain.factor, plain.variance)
        engine, xp, size, factor = self.engine, self.engine.xp, self.rank, self.factor
        sharpest = xp.argsort(-sharpness, axis=-1)[:, :size, None] if size < self.dimension else None
        places = xp.arange(size)[None, :, None] if sharpest is None else sharpest
        is_picked = (places == xp.arange(self.dimension)) & (sharpness > MOST_CANCELLATION)[:, None, :]
        self.picks, is_taken = xp.astype(is_picked, xp.float64), xp.any(is_picked, axis=1)
        self.others = xp.astype(~is_taken, xp.float64)[:, :, None]

        own = xp.where(xp.any(is_picked, axis=2), matvec(engine, self.picks, self.variance), 1.0)
        head = joined(engine, [engine.matmul(self.picks, factor), diagonal_matrix(engine, xp.sqrt(own))], 2)
        lower = triangularised(engine, joined(engine, [head, xp.eye(size, 2 * size)[None, ...]], 1))
        self.head, self.crossed = Factored(engine, lower[:, :size, :size]), lower[:, size:, :size]
        self.is_dependent = ~(engine.diagonal(self.head.root()) > ROOT_ROUNDING * row_norms(engine, head))
        self.rest_factor = factor * self.others
        narrowed = engine.matmul(self.rest_factor, lower[:, size:, size:])
        rest_variance = xp.where(is_taken, 1.0, self.variance)
        # R constants would already fix z, so one more is a sum of the others.
        self.has_too_many = xp.any(rest_variance == 0, axis=-1)
        self.rest = low_rank(engine, narrowed, nonzero_or_one(engine, rest_variance), rounds - 1)

    def is_singular(self) -> Array:
        return self.engine.xp.any(self.is_dependent, axis=-1) | self.has_too_many | self.rest.is_singular()

    def half_log_det(self) -> Array:
        result: Array = self.head.half_log_det() + self.rest.half_log_det()
        return result

    def _split(self, columns: Array) -> tuple[Array, Array]:
        """The sharp coordinates whitened, and what they leave of the others."""
        engine = self.engine
        whitened = engine.solve_lower(self.head.root(), engine.matmul(self.picks, columns))
        return whitened, columns * self.others - engine.matmul(self.rest_factor, engine.matmul(self.crossed, whitened))

    def squares(self, columns: Array) -> Array:
        whitened, left = self._split(columns)
        return self.engine.dot(whitened.mT, whitened.mT) + self.rest.squares(left)

    def quick_squares(self, columns: Array) -> Array:
        whitened, left = self._split(columns)
        return self.engine.dot(whitened.mT, whitened.mT) + self.rest.quick_squares(left)

    def solve_columns(self, columns: Array) -> Array:
        engine, (whitened, left) = self.engine, self._split(columns)
        solved = self.rest.solve_columns(left)
        pull = whitened - engine.matmul(self.crossed.mT, engine.matmul(self.rest_factor.mT, solved))
        return solved + engine.matmul(self.picks.mT, engine.solve_lower(self.head.root(), pull, transposed=True))

    @once
    def inverse_diagonal(self) -> Array:
        own = matvec(self.engine, self.picks.mT, self.squares(self.picks.mT))
        result: Array = self.rest.inverse_diagonal() * self.others[:, :, 0] + own
        return result

    def diagonal_trace(self, variance: Array) -> Array:
        return self.engine.dot(variance, self.inverse_diagonal())


def low_rank(engine: Engine, factor: Array, variance: Array, rounds: int = MOST_ROUNDS) -> LowRank:
    xp, plain = engine.xp, LowRank(engine, factor, variance)
    is_mild = xp.sum(engine.diagonal(plain.capacitance_entries()), axis=-1) < TOTAL_SHARPNESS
    if not rounds or all_true(engine, is_mild):
        return plain
    sharpness = xp.where(variance > 0, xp.minimum(engine.dot(factor, factor) / variance, 1e300), math.inf)
    sharpness = xp.where(is_mild[:, None], 0.0, sharpness)
    return _Sharp(plain, sharpness, rounds) if any_true(engine, sharpness > MOST_CANCELLATION) else plain


def spread_divergence(p: LowRank, q: LowRank) -> Array:
    """tr(q⁻¹p) − D − ln|q⁻¹p|."""
    engine, xp = q.engine, q.engine.xp
    trace = q.diagonal_trace(p.variance) + xp.sum(q.quick_squares(p.factor), axis=-1)
    log_p, log_q = 2 * p.half_log_det(), 2 * q.half_log_det()
    total = xp.where(xp.isnan(trace), math.inf, trace - q.dimension - (log_p - log_q))
    cancelled = total < NEARLY_EQUAL * (q.dimension + xp.abs(log_p) + xp.abs(log_q))
    return redone(engine, cancelled, (total,), _by_integral, p, q)[0]


def _by_integral(p: LowRank, q: LowRank) -> tuple[Array]:
    """With Δ = p − q, it is tr(q⁻¹Δ) less the mean of tr((q + tΔ)⁻¹Δ) over t in [0, 1]. Each is as small as Δ."""
    engine, xp, rank = q.engine, q.engine.xp, max(p.rank, q.rank)
    first, second = (joined(engine, [e.factor, xp.zeros((1, e.dimension, rank - e.rank))], 2) for e in (p, q))

    def trace(under: LowRank) -> Array:
        products = under.solve_columns(first - second) * (first + second)
        return engine.dot(p.variance - q.variance, under.inverse_diagonal()) + xp.sum(products, axis=(1, 2))

    total = trace(q)
    for t, weight in _NODES:
        factor = joined(engine, [t**0.5 * p.factor, (1 - t) ** 0.5 * q.factor], 2)
        total = total - weight * trace(low_rank(engine, factor, t * p.variance + (1 - t) * q.variance))
    return (xp.maximum(total, 0.0),)


def draws(engine: Engine, fields: tuple[Array, Array, Array | None], standard: Array) -> Array:
    """μ + Wz + √v·e, where z and then e are the `standard` normals (B, N, R + D). With no v, they are just z."""
    (mean, factor, variance), rank = fields, fields[1].shape[2]
    x = engine.matmul(standard[:, :, :rank], factor.mT)
    if variance is not None:
        x += standard[:, :, rank:] * engine.xp.sqrt(variance)[:, None, :]
    x += mean[:, None, :]
    return x
