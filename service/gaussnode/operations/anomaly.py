"""Learning what normal rows look like, and scoring new rows."""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from gaussnode.engines.protocol import Array
from gaussnode.errors import refusal
from gaussnode.models.anomaly.fit import BLOCKS, MOST_COMPONENTS, TRIAL_STEPS
from gaussnode.models.anomaly.screening import CONCENTRATION_STEPS, Scales
from gaussnode.models.anomaly.tail import FEWEST_DOF, KNOTS, MOST_DOF, Tail
from gaussnode.operations.answers import Fields, Result
from gaussnode.operations.densities import PartialVector, missing_work, scoring_launches
from gaussnode.operations.estimate import PASS, Estimate, matrix_scratch, matrix_work, reading_scratch, reading_work
from gaussnode.operations.gaussians import Gaussian
from gaussnode.operations.iterative import MODEL_VERSION, PROGRESS, SWEEP_LAUNCHES, FitRequest, model_header
from gaussnode.operations.jobs import anomaly
from gaussnode.operations.names import NAMES, Named
from gaussnode.operations.route import BatchRoute, Job
from gaussnode.operations.schema import WHOLE, Input, Seed
from gaussnode.operations.shapes import Shapes, shaped_like
from gaussnode.wire.fields import Numbers, Tensor

TAIL = Fields(
    "AnomalyTailOut",
    "From a score to the log of its tail probability: a table, and a generalised Pareto beyond its last entry.",
    scores=Result("(Q): rising from 0.", "Q", always=True),
    log_probabilities=Result("(Q).", "Q", always=True),
    scale=Result("The Pareto's scale.", always=True),
    shape=Result("The Pareto's shape.", always=True),
)
ANOMALY_MODEL = Fields(
    "AnomalyModelOut",
    "Up to four Student t components, over the columns as (x − centre)/scale.",
    **model_header("anomaly"),
    names=NAMES,
    centre=Result("(D): each column's median; null if it had no values.", "D", item="MaybeNumber", always=True),
    scale=Result("(D): its robust sd; 0 if it was constant.", "D", item="MaybeNumber", always=True),
    weights=Result("(K): each component's share of the normal rows.", "K", always=True),
    components=Result(
        "A batch of K locations and scale matrices.",
        fields=Fields(
            "AnomalyComponentsOut",
            mean=Result("(K, D).", "KD", always=True),
            covariance=Result("(K, D, D).", "KDD", always=True),
        ),
        always=True,
    ),
    dof=Result("Their degrees of freedom.", always=True),
    tail=Result("How often normal rows reach each score.", fields=TAIL, always=True),
)


class AnomalyFitRequest(FitRequest):
    path, summary = "anomaly/fit", "Learn what normal rows look like, from rows that may hold outliers"
    example = {
        "x": [[step % 5, 2 * (step % 5) + step % 3] for step in range(14)] + [[2, -9999], [3, None]],
    }

    x: Annotated[Tensor, Numbers("ND", batch_axes=0, missing=True, table=True)]
    """(N, D): at least 10 rows, in time order if they have one. A null is a missing value."""
    seed: Seed = 0
    """One seed gives one answer."""

    result = Fields(
        "AnomalyFitResult",
        model=Result("Valid input for `score`, unchanged.", fields=ANOMALY_MODEL),
        outlier=Result("(N): the rows that were left out of the model, whole or in part.", "N", item="Boolean"),
        **PROGRESS,
    )

    def prepare(self) -> Job:
        shapes = Shapes(self)
        rows, dimension = shapes["N"], shapes["D"]
        size = min(MOST_COMPONENTS, max(rows // max(dimension, 1), 1))
        passes = CONCENTRATION_STEPS + size * (TRIAL_STEPS + size + 2) + self.sweeps
        one_pass = rows * dimension * (2 * dimension + 4 * PASS) + missing_work(self.x, rows, grouped=True)
        work = passes * (one_pass + size * matrix_work(dimension)) + 6 * size**2 * BLOCKS * matrix_work(dimension)
        scratch = rows * (10 * dimension + 40) + size * BLOCKS * matrix_scratch(dimension)
        results = rows + size * (dimension + 2) ** 2 + 2 * KNOTS + self.max_iterations
        launches = (passes + size**2 * BLOCKS + dimension) * SWEEP_LAUNCHES
        estimate = Estimate(dimension, shapes.numbers, results, work, scratch, launches)
        return Job(estimate, self.scheduled(anomaly.fit), (self.x.values[0], self.seed), shapes)


class AnomalyTail(Input):
    """As `fit` returned it."""

    scores: Annotated[Tensor, Numbers("Q", batch_axes=0)]
    """(Q): rising from 0."""
    log_probabilities: Annotated[Tensor, Numbers("Q", batch_axes=0)]
    """(Q): falling from 0."""
    scale: Annotated[float, Field(ge=1e-100, le=1e100)]
    """The Pareto's scale."""
    shape: Annotated[float, Field(ge=1e-100, le=1)]
    """The Pareto's shape."""

    def given(self) -> Tail:
        scores, logs = self.scores.values[0], self.log_probabilities.values[0]
        if scores[0] != 0 or logs[0] != 0 or (np.diff(scores) <= 0).any() or (np.diff(logs) > 0).any():
            reason = "From 0, the scores must rise and their logs fall. Send the model as `fit` returned it."
            raise refusal("out_of_range", reason, "/model/tail")
        return Tail(scores, logs, np.array([self.scale]), np.array([self.shape]))


class AnomalyModel(Named):
    """As `fit` returned it."""

    kind: Literal["anomaly"] = "anomaly"
    """Which model this is."""
    version: Annotated[int, Field(ge=2, le=MODEL_VERSION), WHOLE] = 2
    """The format of the model."""
    centre: Annotated[Tensor, Numbers("D", batch_axes=0, missing=True)]
    """(D)."""
    scale: Annotated[Tensor, Numbers("D", batch_axes=0, missing=True, sign="not_negative")]
    """(D)."""
    weights: Annotated[Tensor, Numbers(sign="positive")]
    """(K)."""
    components: Gaussian
    """A batch of K."""
    dof: Annotated[float, Field(ge=FEWEST_DOF, le=MOST_DOF)]
    """Their degrees of freedom."""
    tail: AnomalyTail
    """How often normal rows reach each score."""


class AnomalyScoreRequest(BatchRoute):
    path, summary = "anomaly/score", "How strange each row is, whether to flag it, and the column most at fault"
    example = {
        "model": {
            "kind": "anomaly",
            "version": 2,
            "centre": [20.0, 1000.0],
            "scale": [2.0, 15.0],
            "weights": [1.0],
            "components": {"mean": [[0.0, 0.0]], "covariance": [[[1.0, 0.5], [0.5, 1.0]]]},
            "dof": 30.0,
            "tail": {"scores": [0.0, 3.0], "log_probabilities": [0.0, -3.0], "scale": 1.0, "shape": 0.02},
        },
        "x": [[21.0, 1010.0], [19.0, 1150.0], [None, 990.0]],
    }

    model: AnomalyModel
    """The fitted model."""
    x: PartialVector
    """(D): the rows. A null is a missing value, and a row is judged by the values that it has."""
    false_alarm_rate: Annotated[float, Field(gt=0, lt=1)] = 0.001
    """The share of normal rows that `outlier` may flag."""

    result = Fields(
        "AnomalyScoreResult",
        score=Result("Larger is stranger. It is finite, and at least 0."),
        log_tail_probability=Result("The log of the chance that a normal row scores as high."),
        outlier=Result("Whether that chance is below `false_alarm_rate`.", item="Boolean"),
        worst=Result("The column with the largest z-score, either way; 0 for a row of nulls.", item="Integer"),
        z_scores=Result(
            "(D): how far each value is from what the others predict.", "D", item="MaybeNumber", default=False
        ),
        imputed=Result(
            "(D): `x`, with each null filled by its expected value.", "D", item="MaybeNumber", default=False
        ),
    )

    def prepare(self) -> Job:
        shapes, model, x = Shapes(self, ["x"], all_pairs=True), self.model, self.x
        count, dimension, given = shapes.columns.length, shapes["D"], model.components.given()
        scales = Scales(model.centre.values[0], model.scale.values[0])
        if not count or (np.isnan(scales.centre) != np.isnan(scales.scale)).any():
            reason = "A model has a component, and nulls in `centre` only where `scale` has them. Send it as it was."
            raise refusal("shape_mismatch", reason, "/model")
        rows = shapes.rows.length
        results = rows * sum(dimension if name in ("z_scores", "imputed") else 1 for name in self.outputs)
        passes = (count + 2) * max(rows, 1)
        work = reading_work(given) + passes * (dimension * (dimension + 4 * PASS) + 40 * PASS)
        work += missing_work(x, passes, grouped=True)
        scratch = reading_scratch(given, whole=True) + 3 * x.values.size * x.has_missing
        estimate = Estimate(dimension, shapes.numbers, results, work, scratch, 2 * scoring_launches(x, count))
        weights, dof = np.broadcast_to(model.weights.values, count), np.array([model.dof])
        arguments = (scales, weights, given, dof, model.tail.given(), math.log(self.false_alarm_rate), self.outputs)
        return Job(estimate, anomaly.score, (x.values, x.has_missing, *arguments), shapes)

    def shaped(self, path: str, value: Array, shapes: Shapes) -> Array:
        return shaped_like(self.x, value)
