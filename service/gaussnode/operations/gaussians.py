"""A Gaussian as it is sent and as it is returned."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from gaussnode.errors import refusal
from gaussnode.maths.engine import Results
from gaussnode.maths.gaussian import forms, tails
from gaussnode.maths.gaussian.forms import FIELDS, GivenGaussian
from gaussnode.maths.nodes.precision import GivenWishart
from gaussnode.operations.operation import PASS, Estimate
from gaussnode.operations.schema import (
    Input,
    Matrix,
    MatrixOut,
    NotNegative,
    NumberOut,
    Positive,
    PositiveVector,
    Schema,
    Vector,
    VectorOut,
)
from gaussnode.operations.shapes import Shapes
from gaussnode.wire.fields import Tensor

Form = Annotated[forms.Form, Field(description="The form in which the Gaussian is returned.")]
_FORM_FIELDS = tuple(dict.fromkeys(name for pair in FIELDS.values() for name in pair))
_FORMS = {pair[1]: form for form, pair in FIELDS.items()}
LIST_ENTRY_WORK, LIST_ENTRY_LAUNCHES = 2_000_000, 50

EXAMPLE = {"mean": [1.0, -2.0], "covariance": [[2.0, 0.6], [0.6, 1.0]]}


class Fitted(Input):
    """How a Gaussian was estimated. It changes only `log_tail_probability`, from χ² to F."""

    count: Positive
    """The rows behind the estimate."""
    ddof: NotNegative
    """The divisor of the scatter was the count less this."""
    effective_count: Positive | None = None
    """What the rows are worth, if some had nulls. The tail then goes by this."""

    def given(self) -> tails.Fitted:
        count, ddof, rows = self.count.values, self.ddof.values, self.effective_count or self.count
        if np.any(ddof >= count):
            raise refusal("out_of_range", "`ddof` must be below `count`.", self.ddof.place.pointer)
        return tails.Fitted(rows.values, ddof / count * rows.values, rows.place)


class Gaussian(Input):
    """`mean` with one of the matrices or `variance`, or else `phi1` with `phi2`. Each may have a batch axis."""

    mean: Vector | None = None
    """(D)."""
    covariance: Matrix | None = None
    """(D, D), symmetric and positive definite."""
    precision: Matrix | None = None
    """(D, D): the inverse of the covariance."""
    phi1: Vector | None = None
    """(D): precision times mean."""
    phi2: Matrix | None = None
    """(D, D): minus half the precision."""
    second_moment: Matrix | None = None
    """(D, D): E[xxᵀ]."""
    covariance_cholesky: Matrix | None = None
    """(D, D): lower L with L Lᵀ the covariance."""
    precision_cholesky: Matrix | None = None
    """(D, D): lower L with L Lᵀ the precision."""
    variance: PositiveVector | None = None
    """(D): a diagonal covariance."""
    fitted: Fitted | None = None
    """As `fit` returned it."""

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        self.one_of(*FIELDS.values(), among=_FORM_FIELDS)
        return self

    def given(self) -> GivenGaussian:
        """Call it after `Shapes` has seen the request."""
        (name,) = self.__pydantic_fields_set__ & _FORMS.keys()
        form = _FORMS[name]
        vector, spread = getattr(self, FIELDS[form][0]), getattr(self, name)
        values = vector.values
        if self.fitted is not None and len(values) == 1:
            # `fitted` may be all that has the batch.
            values = np.broadcast_to(values, (len(self.fitted.given().ddof), values.shape[1]))
        return GivenGaussian(form, values, spread.values, spread.place)

    def with_fitted(self, results: Results) -> Results:
        """Hand `fitted` on to the Gaussian in these results."""
        if self.fitted is None:
            return results
        shape = next(iter(results.values())).shape[:1]
        return results | {
            f"gaussian/fitted/{name}": np.broadcast_to(each.values, shape) for name, each in self.fitted if each
        }


class FittedOut(Schema):
    """How a Gaussian was estimated."""

    count: NumberOut
    """The rows behind the estimate."""
    ddof: NumberOut
    """The divisor of the scatter was the count less this."""
    effective_count: NumberOut = None
    """What the rows are worth, if some had nulls."""


class GaussianOut(Schema):
    """The two fields of the form that was asked for. It is valid input as it stands."""

    mean: VectorOut = None
    """(D)."""
    covariance: MatrixOut = None
    """(D, D)."""
    precision: MatrixOut = None
    """(D, D)."""
    phi1: VectorOut = None
    """(D)."""
    phi2: MatrixOut = None
    """(D, D)."""
    second_moment: MatrixOut = None
    """(D, D)."""
    covariance_cholesky: MatrixOut = None
    """(D, D), lower triangular."""
    precision_cholesky: MatrixOut = None
    """(D, D), lower triangular."""
    fitted: FittedOut | None = None
    """Present if it came from `fit`."""


class GaussianResult(Schema):
    gaussian: GaussianOut
    """In the form that was asked for."""


def given_wishart(dof: Tensor, inverse_scale: Tensor) -> GivenWishart:
    least = inverse_scale.values.shape[-1] - 1
    if (too_few := dof.values <= least).any():
        pointer = dof.place.pointer + (f"/{too_few.argmax()}" if dof.batch_axes else "")
        raise refusal("out_of_range", f"A Wishart needs `dof` above D − 1 = {least}.", pointer)
    return GivenWishart(dof.values, inverse_scale.values, inverse_scale.place)


def matrix_work(dimension: int) -> int:
    """Checking, factorising and inverting one matrix."""
    return dimension**2 * (dimension + 4 * PASS)


def reading_work(given: GivenGaussian) -> int:
    if given.form == "variance":
        return PASS * given.spread.size
    return max(len(given.spread), 1 if given.shared else len(given.vector)) * matrix_work(given.vector.shape[1])


def matrix_scratch(dimension: int) -> int:
    """The factors and temporaries of one matrix."""
    return 6 * dimension**2


def reading_scratch(given: GivenGaussian, whole: bool = False) -> int:
    """`whole` if every item's factors are held at once."""
    # Even one row, met with each of them, has a vector for each.
    vectors = 4 * max(len(given.vector), len(given.spread)) * int(given.vector.shape[1]) * whole
    if given.form == "variance":
        return vectors
    held = max(len(given.spread), 1 if given.shared else len(given.vector)) if whole else 1
    return vectors + held * matrix_scratch(given.vector.shape[1])


def list_work(entries: int, items: int, dimension: int) -> int:
    """What Python spends on the entries of a list of Gaussians or summaries, again for each block of the batch."""
    return entries * LIST_ENTRY_WORK * (1 + min(items, items * entries * dimension**2 // 2**16))


def gaussian_estimate(shapes: Shapes, dimension: int, returned: int, matrices: int) -> Estimate:
    """For an operation that works through so many `matrices`, and returns Gaussians of `returned` coordinates."""
    results = shapes.items * (returned + returned**2 + 1)
    work = max(matrices, 1) * 3 * matrix_work(dimension) + PASS * results + shapes.items * dimension**2
    return Estimate(dimension, shapes.numbers, results, work, 2 * matrix_scratch(dimension))
