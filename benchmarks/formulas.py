"""What a user would write in PyTorch or JAX where there is no library call. None checks its input."""

import math

LOG_2PI = math.log(2 * math.pi)


def outer(vectors):
    return vectors[..., :, None] * vectors[..., None, :]


def matvec(matrices, vectors):
    return (matrices @ vectors[..., None])[..., 0]


def log_density(lib, x, mean, covariance):
    lower = lib.cholesky(covariance)
    return (-0.5 * ((lib.whiten(lower, x - mean) ** 2).sum(-1) + x.shape[-1] * LOG_2PI) - lib.half_log_det(lower),)


def all_pairs(lib, x, mean, covariance):
    lower = lib.cholesky(covariance)
    distances = (lib.solve_lower(lower, x.T - mean[:, :, None]) ** 2).sum(1).T
    return (-0.5 * (distances + x.shape[-1] * LOG_2PI) - lib.half_log_det(lower),)


def log_density_with_gaps(lib, x, mean, covariance):
    gaps = lib.xp.isnan(x)
    masked = lib.xp.where(gaps[..., :, None] | gaps[..., None, :], lib.eye(covariance), covariance)
    (logs,) = log_density(lib, lib.xp.where(gaps, mean, x), mean, masked)
    return (logs + 0.5 * LOG_2PI * lib.xp.where(gaps, lib.xp.ones_like(x), 0.0).sum(-1),)


def moments(lib, phi1, phi2):
    lower = lib.cholesky(-2 * phi2)
    covariance, half_log_det = lib.inverse(lower), lib.half_log_det(lower)
    mean = matvec(covariance, phi1)
    entropy = 0.5 * phi1.shape[-1] * (LOG_2PI + 1) - half_log_det
    return covariance + outer(mean), mean, covariance, half_log_det - 0.5 * (mean * phi1).sum(-1), entropy


def to_precision(lib, covariance):
    return (lib.inverse(lib.cholesky(covariance)),)


def kl(lib, mean_p, covariance_p, mean_q, covariance_q):
    p, q = lib.cholesky(covariance_p), lib.cholesky(covariance_q)
    squares = (lib.solve_lower(q, p) ** 2).sum((-2, -1)) + (lib.whiten(q, mean_p - mean_q) ** 2).sum(-1)
    return (0.5 * (squares - p.shape[-1]) + lib.half_log_det(q) - lib.half_log_det(p),)


def marginal(lib, mean, covariance):
    """With the factorisation that a distribution object makes to check its input and its result."""
    kept = covariance[..., ::2, ::2]
    return kept, mean[..., ::2], lib.half_log_det(lib.cholesky(covariance)), lib.half_log_det(lib.cholesky(kept))


def _update(lib, mean, covariance, crossed, innovation, spread):
    lower = lib.cholesky(spread)
    gain, whitened = lib.solve_lower(lower, crossed), lib.whiten(lower, innovation)
    evidence = -0.5 * ((whitened**2).sum(-1) + innovation.shape[-1] * LOG_2PI) - lib.half_log_det(lower)
    return mean + matvec(gain.mT, whitened), covariance - gain.mT @ gain, evidence


def condition(lib, mean, covariance, order, values):
    seen, rest = order[: values.shape[-1]], order[values.shape[-1] :]
    kept, crossed, spread = (covariance[..., i[:, None], j] for i, j in ((rest, rest), (seen, rest), (seen, seen)))
    return _update(lib, mean[..., rest], kept, crossed, values - mean[..., seen], spread)


def affine(lib, mean, covariance, matrix, noise):
    return matrix @ covariance @ matrix.T + noise, mean @ matrix.T


def observe(lib, mean, covariance, matrix, y, noise):
    crossed = matrix @ covariance
    return _update(lib, mean, covariance, crossed, y - mean @ matrix.T, crossed @ matrix.T + noise)


def product(lib, mean_a, covariance_a, mean_b, covariance_b):
    return _update(lib, mean_a, covariance_a, covariance_a, mean_b - mean_a, covariance_a + covariance_b)[:2]


def _wishart(lib, dof, inverse_scale):
    lower, size = lib.cholesky(inverse_scale), inverse_scale.shape[-1]
    logs = (
        lib.digamma((dof + 1 - lib.eye(lower).sum(0).cumsum(0)) / 2).sum()
        + size * math.log(2)
        - 2 * lib.half_log_det(lower)
    )
    return dof * lib.inverse(lower), logs


def vector_cost(lib, x, spread, mean, dof, inverse_scale):
    precision, log_det = _wishart(lib, dof, inverse_scale)
    deviations, size = x - mean, x.shape[-1]
    misfit = ((deviations @ precision) * deviations).sum(-1) + (precision * spread).sum((-2, -1))
    cost_p = 0.5 * (misfit - log_det + size * LOG_2PI)
    cost_q = -lib.half_log_det(lib.cholesky(spread)) - 0.5 * size * (LOG_2PI + 1)
    return cost_p + cost_q, cost_p, cost_q, (cost_p + cost_q).sum()


def messages(lib, x, weights, mean, dof, inverse_scale):
    precision, deviations = _wishart(lib, dof, inverse_scale)[0], x - mean
    return -0.5 * (deviations.T * weights) @ deviations, precision @ (weights @ x), -0.5 * weights.sum() * precision


def update_mean(lib, x, weights, precision, mean, covariance):
    prior = lib.inverse(lib.cholesky(covariance))
    after = lib.inverse(lib.cholesky(prior + weights.sum() * precision))
    centre = after @ (prior @ mean + precision @ (weights @ x))
    return centre, after, kl(lib, centre, after, mean, covariance)[0]


def update_precision(lib, x, weights, mean, dof, inverse_scale):
    deviations = x - mean
    after = inverse_scale + (deviations.T * weights) @ deviations
    return after, dof + weights.sum(), lib.half_log_det(lib.cholesky(after))


def scalar_cost(lib, x, x_variance, mean, mean_variance, v, v_variance):
    misfit = lib.xp.exp(v + v_variance / 2) * ((x - mean) ** 2 + x_variance + mean_variance)
    cost_p, cost_q = 0.5 * (misfit - v + LOG_2PI), -0.5 * (lib.xp.log(x_variance) + LOG_2PI + 1)
    return cost_p + cost_q, cost_p, cost_q, (cost_p + cost_q).sum()


def scalar_gradients(lib, *beliefs):
    return lib.gradient(lambda *each: scalar_cost(lib, *each)[-1], argnums=tuple(range(6)))(*beliefs)


def _scalar_kl(lib, mean, variance, prior_mean, prior_variance):
    return 0.5 * ((variance + (mean - prior_mean) ** 2) / prior_variance - 1 - lib.xp.log(variance / prior_variance))


def scalar_update_mean(lib, x, v, prior_mean, prior_variance):
    variance = 1 / (1 / prior_variance + lib.xp.exp(v))
    mean = variance * (prior_mean / prior_variance + lib.xp.exp(v) * x)
    return mean, variance, _scalar_kl(lib, mean, variance, prior_mean, prior_variance)


def update_log_precision(lib, x, prior_mean, prior_variance):
    """Six Newton steps on the stationarity condition, which suffice for priors as mild as the benchmark's."""
    xp, c = lib.xp, prior_variance / 2
    target = xp.log(prior_variance * x * x / 2) + prior_mean + 2 * c
    t = xp.log(xp.log1p(xp.exp(target)))
    for _ in range(6):
        e = xp.exp(t)
        t = t - (t + e + c * e / (1 + e) - target) / (1 + e + c * e / (1 + e) ** 2)
    mean, variance = prior_mean + c - xp.exp(t), prior_variance / (1 + xp.exp(t))
    return mean, variance, _scalar_kl(lib, mean, variance, prior_mean, prior_variance)


def mixture_score(lib, x, weights, mean, covariance):
    return (lib.logsumexp(all_pairs(lib, x, mean, covariance)[0] + lib.xp.log(weights), 1),)


def mixture_sweep(lib, x, weights, mean, covariance):
    """One sweep of EM, which does the same passes over the rows as a variational one."""
    logs = all_pairs(lib, x, mean, covariance)[0] + lib.xp.log(weights)
    shares = lib.xp.exp(logs - lib.logsumexp(logs, 1)[:, None]).T + 1e-100
    totals = shares.sum(1)
    mean = shares @ x / totals[:, None]
    deviations = x - mean[:, None]
    scatter = (deviations * shares[..., None]).mT @ deviations
    return totals / x.shape[0], mean, scatter / totals[:, None, None] + 1e-6 * lib.eye(scatter)


def regression_sweep(lib, x, y, noise, noise_covariance):
    """The conjugate update of the weights, and one undamped Newton step for those of the noise."""
    precisions = lib.xp.exp(x @ noise + 0.5 * ((x @ noise_covariance) * x).sum(1))
    covariance = lib.inverse(lib.cholesky((x.T * precisions) @ x + lib.eye(x)))
    weights = covariance @ (x.T @ (precisions * y))
    curvature = 0.5 * precisions * ((y - x @ weights) ** 2 + ((x @ covariance) * x).sum(1))
    noise_covariance = lib.inverse(lib.cholesky((x.T * curvature) @ x + lib.eye(x)))
    return noise + noise_covariance @ (x.T @ (0.5 - curvature) - noise), noise_covariance


def box_probability(lib, upper, covariance, uniforms):
    """P(x < upper) for a mean of 0 and each row of `upper`, by Genz's draws one coordinate after another."""
    lower, probability, draws = lib.cholesky(covariance), 1.0, []
    for i, uniform in enumerate(uniforms):
        mass = lib.ndtr((upper[:, i, None] - sum(lower[i, j] * draw for j, draw in enumerate(draws))) / lower[i, i])
        probability = probability * mass
        draws.append(lib.ndtri(mass * uniform))
    return (probability.mean(1),)


def components_sweep(lib, y, loadings, noise):
    """One sweep of EM for probabilistic PCA, on centred rows."""
    covariance = lib.inverse(lib.cholesky(loadings.T @ loadings / noise + lib.eye(loadings)))
    factors = y @ (loadings @ covariance / noise)
    cross = y.T @ factors
    loadings = cross @ lib.inverse(lib.cholesky(factors.T @ factors + len(y) * covariance))
    return loadings, ((y * y).sum() - (loadings * cross).sum()) / (y.shape[0] * y.shape[1])
