import numpy as np
import pytest

from gaussnode.models.columns import tally


@pytest.fixture
def tallied(engine):
    return lambda *arrays: tally(engine, *engine.upload([np.asarray(each, float) for each in arrays]))


def test_quantiles_count_weights_and_skip_nulls(tallied, random):
    values, weights = random.normal(size=200).round(1), random.integers(0, 4, 200)
    found = tallied([*values, np.nan], [*weights, 5])
    for share in (0.0, 0.1, 0.5, 0.99, 1.0):
        assert found.quantile(share) == np.quantile(np.repeat(values, weights), share, method="inverted_cdf")


@pytest.mark.parametrize("fills", [[-9999], [1e37] * 20, [-9999] * 5 + [-999] * 5 + [1e37]])
def test_fill_values_are_cut_off(tallied, random, fills):
    values = random.normal(50, 10, 200)
    found = tallied([*values, *fills]).without_fill_values(0.25)
    assert found.bounds() == pytest.approx((values.min(), values.max()))
    assert found.total == 200


@pytest.mark.parametrize(
    "values",
    [[0] * 99 + [1], [0] * 50 + [1] * 49 + [3], [0] * 40 + [*np.linspace(229, 231, 60)], [np.nan] * 3, [7] * 9],
    ids=["rare flag", "counts", "a common state", "nulls", "constant"],
)
def test_data_is_not_taken_for_fill_values(tallied, values):
    assert tallied(values).without_fill_values(0.25).total == np.isfinite(values).sum()


def test_the_rounding_step_is_found_only_where_there_is_one(tallied, random):
    prices = (50 + random.normal(0, 0.01, 2000).cumsum()).round(2)
    assert tallied(prices).rounding_step() == pytest.approx(0.01)
    assert tallied(np.diff(prices)).rounding_step() == pytest.approx(0.01)
    assert tallied(np.diff(np.log(prices))).rounding_step() == pytest.approx(0.01 / 50, rel=0.05)
    assert tallied(random.normal(size=50)).rounding_step() == 0
    assert tallied(np.arange(8)).rounding_step() == 0
