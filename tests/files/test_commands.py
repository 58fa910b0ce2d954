"""`gaussnode fit` and `gaussnode apply`, as a user runs them."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gaussnode.cli import main
from gaussnode.engines.cpu import NumpyEngine
from tests.support.calls import call
from tests.support.server import free_port
from tests.support.spec import ROOT

ROWS = 80
FITS = {
    "anomaly": "--columns a,b",
    "mixture": "--columns a,b",
    "regression": "--y y",
    "volatility": "--y move",
}


@pytest.fixture
def frame(random):
    a, site = random.normal(size=ROWS), random.choice(["north", "7", "south"], ROWS, p=[0.5, 0.2, 0.3])
    columns = {"id": [f"{row:03}" for row in range(ROWS)], "day": pd.date_range("2024", periods=ROWS), "site": site}
    columns |= {"a": a, "b": a + random.normal(size=ROWS), "move": random.normal(size=ROWS) / 100}
    return pd.DataFrame(columns | {"y": 2 * a + 5 * (site == "7") + random.normal(size=ROWS) / 10})


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, frame):
    """Gives stdout, and keeps stderr in `run.said`. With `fails`, gives the one line of the error."""
    monkeypatch.chdir(tmp_path)
    frame.to_csv("data.csv", index=False)

    def command(line, fails=False):
        arguments, _, target = line.partition(" > ")
        status = 0
        try:
            main(arguments.split())
        except SystemExit as stop:
            status = stop.code
        out, command.said = capsys.readouterr()
        assert bool(status) == fails, command.said
        if fails:
            assert (out, command.said.count("\n")) == ("", 1)
            return command.said
        if target:
            Path(target).write_text(out, encoding="utf-8")
        return out

    return command


def table(text):
    return pd.read_csv(io.StringIO(text), dtype={"id": str, "site": str})


@pytest.mark.parametrize("kind", FITS)
def test_the_answers_are_the_routes_in_process_and_on_a_service(run, frame, url, kind):
    x = {name: frame[name].tolist() for name in (("site", "a", "b", "move") if kind == "regression" else "ab")}
    data = {"volatility": {"y": frame["move"].tolist()}, "regression": {"x": x, "y": frame["y"].tolist()}}
    data = data.get(kind, {"x": x})
    model = call(NumpyEngine(), f"{kind}/fit", **data, **{"components": 10} if kind == "mixture" else {})["model"]
    expected = call(NumpyEngine(), f"{kind}/{'predict' if kind == 'regression' else 'score'}", model=model, **data)
    expected.pop("model", None)
    for where in ("", f"--url {url}"):
        run(f"fit {kind} data.csv {FITS[kind]} {where} > model.json")
        got = table(run(f"apply model.json data.csv {where or '--plot picture.png'}"))
        assert list(got) == [*frame, *expected]
        assert got["id"].tolist() == frame["id"].tolist()
        for name, values in expected.items():
            wanted = ["ab"[index] for index in values] if name == "worst" else pytest.approx(values.tolist(), rel=1e-6)
            assert got[name].tolist() == wanted
    assert Path("picture.png").read_bytes().startswith(b"\x89PNG")


def test_a_messy_file_gives_what_the_clean_one_does(run, frame):
    text = "Größen;;\r\n\r\n" + frame.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    Path("messy.csv").write_bytes(text.encode("cp1252"))
    model = run("fit regression data.csv --y y > model.json")
    assert run("fit regression messy.csv --y Y") == model
    assert run("apply model.json messy.csv") == run("apply model.json data.csv")
    # As Windows PowerShell saves it, with the columns in another order and case.
    Path("wide.json").write_text(model, encoding="utf-16")
    frame.iloc[:, ::-1].rename(columns=str.upper).to_csv("other.csv", index=False)
    assert table(run("apply wide.json other.csv"))["mean"].equals(table(run("apply model.json data.csv"))["mean"])


def test_what_a_model_cannot_use_is_left_out_and_named(run, frame):
    extra = {"who": [f"user{row}" for row in range(ROWS)], "none": None, "timestamp": 1.7e9 + 60 * np.arange(ROWS)}
    frame.assign(**extra, on=frame["a"] > 0, step=np.arange(ROWS)).to_csv("more.csv")
    assert json.loads(run("fit anomaly more.csv"))["names"] == ["a", "b", "move", "y", "on"]
    assert all(repr(name) in run.said.splitlines()[0] for name in ("column_1", "id", "day", "site", "step", *extra))
    model = json.loads(run("fit regression more.csv --y y"))
    assert model["names"] == ["site", "a", "b", "move", "timestamp", "on", "step"]
    assert (model["y_name"], list(model["categories"])) == ("y", ["site"])
    assert all(repr(name) in run.said.splitlines()[0] for name in ("column_1", "id", "day", "who", "none"))


def test_a_category_stays_one_in_a_file_of_digits_and_y_is_scored_where_it_is(run):
    run("fit regression data.csv --y y --columns site,a > model.json")
    Path("new.csv").write_text("site,a\n7,0\n7,1\n")
    got = table(run("apply model.json new.csv"))
    assert (got["mean"].tolist(), "log_density" in got) == (pytest.approx([5, 7], abs=0.2), False)
    Path("new.csv").write_text("site,a,y,notes\n7,0,5,1\n7,1,,oops\n")
    assert table(run("apply model.json new.csv"))["log_density"].isna().tolist() == [False, True]


def test_a_category_is_known_however_its_accents_are_stored_and_a_new_one_is_named(run, frame):
    frame.replace("7", "Île").to_csv("data.csv", index=False)
    run("fit regression data.csv --y y --columns site,a > model.json")
    Path("new.csv").write_text("site,a\nI\u0302le,0\nwest,0\n", encoding="utf-8")
    assert table(run("apply model.json new.csv"))["mean"][0] == pytest.approx(5, abs=0.2)
    assert run.said.endswith("wider: 'west'.\n")


def test_numbers_may_be_categories(run, frame):
    frame.assign(site=pd.factorize(frame["site"])[0]).to_csv("coded.csv", index=False)
    model = json.loads(run("fit regression coded.csv --y y --categories site"))
    assert model["categories"] == {"site": ["0", "1", "2"]}


def test_own_cells_come_back_as_written_but_none_is_a_formula(run):
    Path("model.json").write_text(json.dumps({"weights": [1], "gaussians": {"mean": [[0]], "variance": [[1]]}}))
    kept = ["007", "12345678901234567890", "1.50", "-3.5", "-1e-3", "+2", "NA", "a-b", 'x, "y"\nz', "é"]
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "-cmd|' /C calc'!A0"]
    rows = [
        ["=x", "note", "Log_Density", "log_density_2"],
        *([1e200, each, 1, 2] for each in [*kept, *formulas, "a;=1"]),
    ]
    with Path("new.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    header, *got = csv.reader(io.StringIO(run("apply model.json new.csv --columns =x")))
    assert header == ["'=x", "note", "Log_Density", "log_density_2", "log_density_3"]
    assert [row[1] for row in got] == [*kept, *(f"'{each.strip()}" for each in formulas), "a;'=1"]
    assert {(*row[2:4], float(row[4])) for row in got} == {("1", "2", -sys.float_info.max)}


def test_worst_is_a_name_and_no_formula(run, frame):
    frame[["a", "b"]].rename(columns={"b": "=b"}).to_csv("odd.csv", index=False)
    run("fit anomaly odd.csv > model.json")
    Path("new.csv").write_text("a,=b\n0,99\nNA,NA\n")
    got = table(run("apply model.json new.csv --outputs worst,z_scores"))
    assert (list(got), got["worst"].fillna("").tolist()) == (
        ["a", "'=b", "worst", "z_scores_a", "z_scores_=b"],
        ["'=b", ""],
    )


@pytest.mark.parametrize(
    ("route", "text", "options"),
    [("mixture/score", "p,q\n0.5,1\n", ""), ("regression/predict", "p,q\n9,20\n", "--y q")],
)
def test_a_version_1_model_goes_by_position(run, route, text, options):
    stored = json.loads((ROOT / "tests/contract/stored_version_1.json").read_text())
    (case,) = (each for each in stored if each["route"] == route)
    Path("model.json").write_text(json.dumps(case["request"]["model"]))
    Path("new.csv").write_text(text)
    got = table(run(f"apply model.json new.csv {options}"))
    assert {name: got[name][0] for name in case["answer"]} == pytest.approx(case["answer"])
    assert "--columns" in run("apply model.json data.csv", fails=True)


def test_prices_are_refused_until_they_are_made_returns(run, frame):
    pd.DataFrame({"day": frame["day"], "move": 100 * np.exp(frame["move"].cumsum())}).to_csv("prices.csv", index=False)
    assert "--returns" in run("fit volatility prices.csv", fails=True)
    model = json.loads(run("fit volatility prices.csv --returns > model.json"))
    assert model["scale"] == pytest.approx(0.01, rel=0.3)
    assert "--returns" in run("apply model.json prices.csv", fails=True)
    assert table(run("apply model.json prices.csv --returns"))["log_density"].isna().sum() == 1


def test_the_decimal_mark_may_be_given(run):
    Path("counts.csv").write_text(
        "n\tm\n" + "".join(f"{row * 7 % 13 + 1},{row + 100}\t{row % 5}\n" for row in range(20))
    )
    assert "--decimal" in run("fit anomaly counts.csv", fails=True)
    point, comma = (json.loads(run(f"fit anomaly counts.csv --decimal {mark}")) for mark in ("point", "comma"))
    assert point["centre"][0] == pytest.approx(1000 * comma["centre"][0])


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("fit regression data.csv", "--y"),
        ("fit regression data.csv --y mov", "The nearest is 'move'"),
        ("fit regression data.csv --y day", "Line 2, column 2 ('day')"),
        ("fit volatility data.csv", "--y: 'a', 'b'"),
        ("fit anomaly data.csv --y y", "--y is for regression and volatility"),
        ("fit anomaly data.csv --columns a,day", "is text"),
        ("fit mixture data.csv --components", "--components"),
        ("fit mixture data.csv --components 0", "--components"),
        ("fit cluster data.csv", "mixture"),
        ("fit anomaly absent.csv", "absent.csv: No such file"),
        ("fit anomaly data.csv --url 127.0.0.1", "Check --url"),
        ("fit anomaly data.csv --url http://127.0.0.1:{port}", "Check --url"),
        ("apply data.csv model.json", "data.csv is not JSON"),
        ("apply empty.json data.csv", "empty.json is empty"),
        ("apply list.json data.csv", "holds no model"),
        ("apply faulty.json data.csv", "The model is faulty at /model/"),
        ("apply model.json data.csv", "no column named 'pressure'"),
        ("apply model.json data.csv --plot data.csv", ".png"),
    ],
)
def test_an_error_is_one_line(run, line, says):
    model = {"names": ["pressure"], "weights": [1], "gaussians": {"mean": [[0]], "variance": [[1]]}}
    for name, content in {"model": model, "list": [], "faulty": {"kind": "anomaly", "names": ["a"]}}.items():
        Path(f"{name}.json").write_text(json.dumps(content))
    Path("empty.json").touch()
    assert says in run(line.format(port=free_port()), fails=True)


def test_a_terminal_gets_a_progress_bar(run, monkeypatch):
    run("fit anomaly data.csv")
    assert "sweeps" not in run.said
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run("fit anomaly data.csv")
    assert "sweeps" in run.said


def test_a_process_reads_a_pipe_and_stops_quietly_when_its_reader_does(run):
    run("fit volatility data.csv --y move > model.json")
    command = [sys.executable, "-c", "from gaussnode.cli import main; main()", "apply", "model.json", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(b"move\n" + b"0.01\n-0.02\n" * 5000)
        process.stdin.close()
        assert process.stdout.readline() == b"move,std,lower,upper,log_density\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_nothing_slow_is_imported_before_it_is_needed():
    program = "import sys, gaussnode.cli.fit, gaussnode.cli.apply; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numba", "scipy", "fastapi", "uvicorn", "matplotlib", "httpx"} & set(loaded)
