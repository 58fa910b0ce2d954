"""The E step of EM: Σw⟨d⟩ and Σw⟨ddᵀ⟩ about a Gaussian's mean, with each NaN unknown given the rest of its row."""

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.patterns import Group, map_groups
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.missing import Completion
from gaussnode.engines.arrays import common_batch, with_batch
from gaussnode.engines.linear import weighted_gram
from gaussnode.engines.protocol import Array, Engine


def expect_masked(engine: Engine, x: Array, weights: Array, gaussian: Gaussian) -> Results:
    """The plain way, for a batch of small fits: each row factorises its own Λₘₘ, padded with the identity."""
    xp, (_, rows, dimension) = engine.xp, x.shape
    batch = common_batch(x, gaussian.mean, gaussian.covariance.cholesky())
    missing = with_batch(engine, xp.isnan(x), batch)
    precision = gaussian.precision.matrix()
    known = xp.where(missing, 0.0, x - gaussian.mean[:, None, :])
    pull = xp.where(missing, engine.matmul(known, precision), 0.0)
    both = missing[..., :, None] & missing[..., None, :]
    padded = xp.reshape(xp.where(both, precision[:, None, ...], xp.eye(dimension)), (-1, dimension, dimension))
    blocks = Dense(engine, padded)
    deviations = known - xp.reshape(blocks.solve(xp.reshape(pull, (-1, dimension))), (batch, rows, dimension))
    uncertainty = xp.where(both, xp.reshape(blocks.inverse.matrix(), both.shape), 0.0)
    weighted = deviations * weights[:, :, None]
    spread = xp.sum(uncertainty * weights[:, :, None, None], axis=1)
    return {"first": xp.sum(weighted, axis=1), "second": engine.matmul(weighted.mT, deviations) + spread}


def expect_grouped(runner: Runner, x: Array, weights: Array, groups: list[Group], gaussian: Gaussian) -> Results:
    """The fast way, for one fit of rows (N, D)."""
    engine, xp = runner.device, runner.device.xp

    def of_group(rows: Array, columns: Array) -> Results:
        shares = xp.take(weights, rows)
        completion = Completion(engine, gaussian.covariance, xp.take(x, rows, axis=0) - gaussian.mean, columns)
        deviations = completion.deviations()
        second = weighted_gram(engine, deviations.mT[None, ...], shares[None, None, :])
        first = xp.matmul(shares[None, :], deviations)
        return {"first": first, "second": second + completion.summed_uncertainty(shares)}

    def width(group: Group) -> int:
        return int(max(x.shape[1], group.columns.shape[1] ** 2 * (group.columns.shape[0] > 1)))

    return map_groups(runner, of_group, groups, width, ("first", "second"))
