"""Gaussians with a `covariance_factor`, beside PyTorch's `LowRankMultivariateNormal`."""

from functools import partial

import torch

from benchmarks.cases import Case, Cases
from benchmarks.libraries import in_torch

LowRank = partial(torch.distributions.LowRankMultivariateNormal, validate_args=False)
PEER = "torch.distributions"


class LowRankCases(Cases):
    """Each method gives a case with `size` coordinates, and a rank that is drawn at random."""

    def factored(self, batch, size):
        rank = self.between(3, min(size // 4, 24))
        return self.normal(*batch, size), self.normal(*batch, size, rank), self.positive(*batch, size)

    def log_density(self, batch, size, per_item=False):
        gaussian, x = self.factored(batch if per_item else (), size), self.normal(*batch, size)
        peers = {PEER: in_torch(lambda x, *fields: [LowRank(*fields).log_prob(x)], x, *gaussian)}
        label = _label(gaussian) + (", per item" if per_item else ", shared")
        return Case("gaussian/log-density", label, {"x": x, "gaussian": _sent(gaussian)}, "log_density", peers)

    def kl(self, batch, size):
        p, q = self.factored(batch, size), self.factored(batch, size)

        def divergence(*fields):
            return [torch.distributions.kl_divergence(LowRank(*fields[:3]), LowRank(*fields[3:]))]

        return Case(
            "gaussian/kl", _label(q), {"p": _sent(p), "q": _sent(q)}, "kl", {PEER: in_torch(divergence, *p, *q)}
        )

    def entropy(self, batch, size):
        gaussian = self.factored(batch, size)
        request = {"gaussian": _sent(gaussian), "outputs": ["entropy"]}
        peers = {PEER: in_torch(lambda *fields: [LowRank(*fields).entropy()], *gaussian)}
        return Case("gaussian/moments", _label(gaussian) + ", entropy", request, "entropy", peers)

    def sample(self, batch, size):
        gaussian = self.factored((), size)
        peers = {PEER: in_torch(lambda *fields: [LowRank(*fields).sample(batch)], *gaussian)}
        return Case("gaussian/sample", _label(gaussian), {"gaussian": _sent(gaussian), "count": batch[0]}, None, peers)

    def plan(self):
        """As `Cases.plan`: the method, the batch and the size of each case."""
        per_item = partial(self.log_density, per_item=True)
        for method, numbers in (
            (self.log_density, 3e6),
            (self.sample, 2e6),
            (per_item, 2e5),
            (self.kl, 2e5),
            (self.entropy, 2e5),
        ):
            for span in ((20, 40), (400, 600), (8000, 12_000), (80_000, 120_000)):
                size = self.between(*span)
                yield method, (max(round(numbers / size), 1),), size


def _label(gaussian):
    return f"rank {gaussian[1].shape[-1]}"


def _sent(gaussian):
    return dict(zip(("mean", "covariance_factor", "variance"), gaussian, strict=True))
