import gzip
import pickle
import subprocess
import sys
from decimal import Decimal

import httpx
import numpy as np
import pandas as pd
import pytest

from gaussnode.client import Client, GaussnodeError
from gaussnode.wire import packing
from tests.support.gaussians import close

GAUSSIAN = {"mean": [0, 1], "variance": (1, 4)}
ROWS = [[1, 2], [3, None]]


@pytest.mark.parametrize(
    "x",
    [
        ROWS,
        [np.array([1.0, 2.0]), np.array([3, np.nan])],
        np.array(ROWS, float).astype(">f4"),
        np.asfortranarray(np.array(ROWS, float)),
        np.ma.masked_equal([[1, 2], [3, -99]], -99),
        pd.DataFrame(ROWS),
        pd.DataFrame(ROWS).convert_dtypes().to_numpy(),
        [[True, Decimal(2)], [3, pd.NA]],
        pd.DataFrame(ROWS).convert_dtypes(),
    ],
)
def test_arrays_frames_and_lists(api, x):
    result = api("gaussian/log-density", x=x, gaussian=GAUSSIAN, outputs=("mahalanobis_squared", "observed_count"))
    close(result["mahalanobis_squared"], [1.25, 9])
    assert result["observed_count"].dtype == np.int64


@pytest.mark.parametrize(
    ("x", "code"),
    [
        ([[1, 2], [3]], "shape_mismatch"),
        (pd.DataFrame([[1, 3], [2, "4"]]), "invalid_request"),
        ([[1, 2], [pd.Timestamp("2020"), 2]], "invalid_request"),
    ],
)
def test_a_refusal_is_a_typed_error(api, x, code):
    with pytest.raises(GaussnodeError, match=f"{code} at /x/1") as caught:
        api("gaussian/log-density", x=x, gaussian=GAUSSIAN)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.status, error.code, error.pointer, len(error.errors)) == (422, code, "/x/1", 1)


def test_a_frame_may_have_boolean_columns_and_a_text_one_is_named_at_any_size(api):
    frame = pd.DataFrame({"a": np.arange(600_000.0), "b": np.arange(600_000) % 4 == 0})
    close(api("gaussian/fit", x=frame, weights=frame["a"] < 8)["gaussian"]["mean"], [3.5, 0.25])
    with pytest.raises(GaussnodeError, match="Column 'site' holds text"):
        api("gaussian/fit", x=frame.assign(site="north"))


def test_each_column_of_a_frame_is_a_series(api, random):
    returns = pd.DataFrame(random.normal(size=(250, 3)) * [0.01, 0.1, 1])
    close(api("volatility/fit", y=returns)["std"].mean(axis=1), [0.01, 0.1, 1], 0.2)


def test_a_fit_shows_its_progress_and_gives_the_same_result(api, random, capsys):
    y, seen = random.normal(size=300), []
    plain = api("volatility/fit", y=pd.Series(y), horizon=np.int64(2))
    followed = api("volatility/fit", y=y, horizon=2, progress=lambda *step: seen.append(step))
    assert seen == list(enumerate(plain["cost_trace"], 1))
    for name in ("std", "ignored", "tail_dof", "forecast_std"):
        np.testing.assert_array_equal(followed[name], plain[name], strict=True)
    api("volatility/fit", y=y, progress=True)
    assert "sweeps" in capsys.readouterr().err
    assert api("gaussian/moments", gaussian=GAUSSIAN, progress=True)["mean"].tolist() == [0, 1]


def test_importing_it_does_not_import_the_server():
    program = "import sys, gaussnode.client; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert not modules & {"fastapi", "uvicorn", "pydantic", "numba", "scipy", "gaussnode.api", "gaussnode.operations"}


def test_a_very_large_call_comes_back_whole(api, http, random):
    x = random.normal(size=(3_300_000, 1))
    result = api("gaussian/statistics", x=x, outputs=["u1"])["u1"]
    assert (result == x).all()
    assert result.flags.writeable
    padded = b'{"x": [[1],%s[2]], "outputs": ["u1"]}' % (b" " * x.nbytes)
    assert http.post("/v1/gaussian/statistics", content=padded).json() == {"u1": [[1], [2]]}
    assert http.post("/v1/gaussian/statistics", content=padded[:-1]).json()["code"] == "malformed_body"


@pytest.mark.parametrize("how", ["compressed", "chunked"])
def test_a_proxy_may_compress_or_chunk_a_result(monkeypatch, how):
    body = b"".join(packing.encode({"u1": np.arange(500.0)}))

    def proxy(_, request):
        headers = {"content-type": packing.MEDIA_TYPE} | ({"content-encoding": "gzip"} if how == "compressed" else {})
        return httpx.Response(
            200, headers=headers, content=gzip.compress(body) if how == "compressed" else iter([body])
        )

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", proxy)
    with Client() as client:
        close(client.post("gaussian/statistics", x=[1])["u1"], np.arange(500.0))
