"""The convergence loop: an exact update that raises the cost is noticed, and fits in a batch do not meet."""

import warnings

import numpy as np
import pytest

from gaussnode.models.loop import CostRose, keeps_exact_step
from gaussnode.models.mixture import fit as mixture
from tests.support.gaussians import close, refused

pytestmark = pytest.mark.whole_blocks


def test_a_wrong_conjugate_update_is_reported_and_dropped(post, monkeypatch, random):
    data, step = {"x": random.normal(size=(80, 2)), "components": 2, "max_iterations": 3}, mixture.Mixture.step
    assert np.isfinite(post("mixture/fit", **data)["cost"])

    def shifted(fit, state):
        return step(fit, state._replace(summary=state.summary._replace(mean=state.summary.mean + 1.0)))

    monkeypatch.setattr(mixture.Mixture, "step", shifted)
    with pytest.warns(CostRose):
        corrupted = post("mixture/fit", **data)
    assert (np.diff(corrupted["cost_trace"]) <= 0).all()


def test_a_rise_fails_any_test_that_does_not_expect_it():
    with pytest.raises(CostRose):
        keeps_exact_step(np.array([5.0, 5.0]), np.array([4.0, 5.001]), 10)


def test_a_rise_within_rounding_is_dropped_in_silence():
    with warnings.catch_warnings(action="error"):
        assert keeps_exact_step(5.0, np.array([4.0, 5.0, 5 + 1e-12]), 10).tolist() == [True, True, False]


@pytest.mark.parametrize("shrinkage", ["auto", [0.0, 0.3, 0.1, 0.05, 0.0]])
def test_a_batch_of_fits_with_nulls_is_each_fitted_alone(post, random, shrinkage):
    """They settle after different numbers of sweeps, and the fourth has a best fit only by its shrinkage."""
    x = random.normal(size=(5, 24, 3)) @ random.normal(size=(5, 3, 3))
    x[:, 8:][random.uniform(size=(5, 16, 3)) < np.array([0.1, 0.4, 0.0, 0.0, 0.2])[:, None, None]] = np.nan
    x[3, :, 2] = x[3, :, 0] + x[3, :, 1]
    x[3, :3, 2] = np.nan
    with refused("degenerate_data"):
        post("gaussian/fit", x=x[3])
    together = post("gaussian/fit", x=x, shrinkage=shrinkage)["gaussian"]
    for item, own in enumerate(np.broadcast_to(shrinkage, 5).tolist()):
        alone = post("gaussian/fit", x=x[item], shrinkage=own)["gaussian"]
        for name in ("mean", "covariance"):
            close(together[name][item], alone[name], 1e-8, 1e-8)
