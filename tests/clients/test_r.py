"""The manual's recipe for R."""

import json
import re
import subprocess

import pytest

from tests.support.manual import DOCUMENTED_URL, blocks

pytestmark = pytest.mark.clients
((RECIPE,),) = (each.values for each in blocks("r"))
FUNCTION = RECIPE[: RECIPE.index("\n}\n") + 3]
SHOW = 'cat(toJSON({}, auto_unbox = TRUE, digits = I(17), na = "null"))'


@pytest.fixture
def r(url, tmp_path):
    def run(program):
        (tmp_path / "main.R").write_text(program.replace(DOCUMENTED_URL, url), encoding="utf-8")
        done = subprocess.run(["env", "LC_ALL=C.UTF-8", "Rscript", "main.R"], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    return run


def test_the_recipe_prints_what_its_comments_say(r):
    assert r(RECIPE).splitlines() == re.findall(r"print\(.*  # (.*)", RECIPE)


@pytest.mark.parametrize(
    ("kind", "use"), [("anomaly", "score"), ("mixture", "score"), ("regression", "predict"), ("volatility", "score")]
)
def test_a_model_of_one_column_makes_the_round_trip_to_the_last_digit(r, http, random, tmp_path, kind, use):
    values = [None, *(1e-5 * random.normal(size=60)).tolist()]
    (tmp_path / "values.json").write_text(json.dumps(values))
    frame = 'x = data.frame("größe" = {0}, row.names = paste0("r", seq_along({0})))'
    in_r, in_python = {
        "volatility": ("y = I({0})", lambda cells: {"y": cells}),
        "regression": (frame + ", y = I(rev({0}))", lambda cells: {"x": {"größe": cells}, "y": cells[::-1]}),
    }.get(kind, (frame, lambda cells: {"x": {"größe": cells}}))
    more = {"components": 1} if kind == "mixture" else {}

    program = f"""{FUNCTION}
        values <- fromJSON("values.json")
        fit <- gaussnode("{kind}/fit", {in_r.format("values")}{", components = 1" * bool(more)})
        used <- gaussnode("{kind}/{use}", model = fit$model, {in_r.format("values[2]")})
        {SHOW.format("lapply(used[names(used) != 'model'], I)")}"""
    model = http.post(f"/v1/{kind}/fit", json=in_python(values) | more).json()["model"]
    expected = http.post(f"/v1/{kind}/{use}", json={"model": model} | in_python(values[1:2])).json()
    expected.pop("model", None)
    assert json.loads(r(program)) == expected


def test_factors_gaussians_and_refusals(r):
    program = f"""{FUNCTION}
        model <- gaussnode("regression/fit", x = iris["Species"], y = iris$Petal.Length)$model
        means <- gaussnode("regression/predict", model = model, x = iris[c(1, 101), ])$mean
        gaussian <- gaussnode("gaussian/fit", x = matrix(c(1, 2, 6)))$gaussian
        kl <- gaussnode("gaussian/kl", p = gaussian, q = list(mean = I(3), variance = I(14 / 3)))$kl
        refusal <- tryCatch(gaussnode("gaussian/fit", x = iris), error = conditionMessage)
        {SHOW.format("list(means, kl, refusal)")}"""
    means, kl, refusal = json.loads(r(program))
    assert means == pytest.approx([1.462, 5.552], abs=0.1)
    assert kl == pytest.approx(0, abs=1e-12)
    assert "Species" in refusal
