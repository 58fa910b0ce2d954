"""Tables over HTTP, in both encodings and through the client."""

import json

import msgspec
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

from gaussnode.client import GaussnodeError
from tests.support.gaussians import close

GAUSSIAN = {"names": ["data", "shape"], "mean": [0.0, 5.0], "variance": [1.0, 4.0]}
TRAPS = ['a":[1,2,3', "[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[", "back\\", "é", ":[" + "1," * 400, None]


def density(x):
    return stats.norm([0, 5], [1, 2]).logpdf(x).sum(axis=1)


def sent(http, encoding, route, request):
    body = json.dumps(request).encode() if encoding == "json" else msgspec.msgpack.encode(request)
    media_type = "application/json" if encoding == "json" else "application/vnd.msgpack"
    return http.post(f"/v1/{route}", content=body, headers={"content-type": media_type, "accept": "application/json"})


@pytest.mark.parametrize("encoding", ["json", "packed"])
@pytest.mark.parametrize("rows", [1, 9, 12_000])
@pytest.mark.parametrize("others", [False, True])
def test_columns_of_any_length_and_name_beside_any_text(http, random, encoding, rows, others):
    x = np.column_stack([random.random(rows) < 0.5, random.normal(size=rows)])
    table = {"shape": x[:, 1].tolist(), "data": x[:, 0].astype(bool).tolist()}
    table = {"note": (TRAPS * rows)[:rows]} | table | {"dtype": [1]} if others else table
    answer = sent(http, encoding, "gaussian/log-density", {"x": table, "gaussian": GAUSSIAN})
    close(answer.json()["log_density"], density(x))


@pytest.mark.parametrize("encoding", ["json", "packed"])
def test_a_long_text_column_is_a_category(http, random, encoding):
    codes = random.integers(0, 5, 6000)
    request = {"x": {"failed": [TRAPS[each] for each in codes]}, "y": (codes + random.normal(size=6000)).tolist()}
    model = sent(http, encoding, "regression/fit", request).json()["model"]
    answer = sent(http, encoding, "regression/predict", {"model": model, "x": {"failed": TRAPS[:5]}})
    close(answer.json()["mean"], range(5), 0, 0.15)


def test_too_many_records_are_refused_with_the_way_to_send_them(http):
    answer = http.post("/v1/gaussian/fit", json={"x": [{"a": 1.5, "b": 2.5}] * 500_000})
    assert answer.status_code == 413
    assert "columns" in answer.json()["detail"]


def test_half_a_surrogate_pair_in_a_name_is_refused(http):
    answer = sent(http, "json", "gaussian/fit", {"x": {"a\ud800": [1, 2, 4]}})
    assert (answer.status_code, answer.json()["code"]) == (422, "invalid_request")


@pytest.mark.parametrize("frame_of", [pd.DataFrame, pl.DataFrame, dict])
def test_a_frame_is_sent_by_name(api, random, frame_of):
    x, days = random.normal(size=(50, 2)), np.arange(50).astype("datetime64[D]")
    frame = frame_of({"when": days, "Shape": x[:, 1], "site": ["a"] * 50, "data": x[:, 0]})
    close(api("gaussian/log-density", x=frame, gaussian=GAUSSIAN)["log_density"], density(x))
    fitted = api("gaussian/fit", x=frame_of({"b": x[:, 1], "a": x[:, 0]}))["gaussian"]
    assert fitted["names"] == ["b", "a"]
    with pytest.raises(GaussnodeError, match="no column named 'b'"):
        api("gaussian/log-density", x=frame, gaussian=fitted)


@pytest.mark.parametrize("frame_of", [pd.DataFrame, lambda cells: pd.DataFrame(cells, dtype="category"), pl.DataFrame])
def test_a_frame_has_categories_with_gaps(api, random, frame_of):
    site, y = ["low", "high", None] * 40, np.tile([0, 10, 5], 40) + 0.1 * random.normal(size=120)
    model = api("regression/fit", x=frame_of({"failed": site}), y=y)["model"]
    assert model["categories"] == {"failed": ["low", "high"]}
    close(api("regression/predict", model=model, x=frame_of({"failed": site[:3]}))["mean"], [0, 10, 5], 0, 0.3)


def test_one_row_of_a_frame_and_labels_that_are_not_all_text_meet_by_name(api):
    row = pd.Series({"shape": 4.0, "site": "a", "data": 1.0})
    close(api("gaussian/log-density", x=row, gaussian=GAUSSIAN)["log_density"], density([[1, 4]])[0])
    frame = pd.DataFrame({2024: [0.0], "shape": [4.0], "data": [1.0]})
    close(api("gaussian/log-density", x=frame, gaussian=GAUSSIAN)["log_density"], density([[1, 4]]))
    with pytest.raises(GaussnodeError, match="More than one column"):
        api("gaussian/log-density", x=pd.concat([frame, frame], axis=1), gaussian=GAUSSIAN)
