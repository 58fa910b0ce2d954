"""A Gaussian as it is sent and as it is returned."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from gaussnode.batching.items import batch_length
from gaussnode.beliefs import forms
from gaussnode.operations.answers import Fields, Result
from gaussnode.operations.jobs.inputs import GivenFitted, GivenGaussian
from gaussnode.operations.jobs.results import FIELDS
from gaussnode.operations.names import NAMES, Named
from gaussnode.operations.schema import Input, Matrix, NotNegative, Positive, Variances, Vector, values_of
from gaussnode.operations.shapes import RANK_AXIS
from gaussnode.wire.fields import Numbers, Tensor

Fraction = Annotated[Tensor, Numbers(sign="fraction")]
Form = Annotated[forms.Form, Field(description="The form in which the Gaussian is returned.")]
_FORM_FIELDS = tuple(dict.fromkeys(name for pair in FIELDS.values() for name in pair))
_FORMS = {pair[1]: form for form, pair in FIELDS.items()}
_CHOICES = (*FIELDS.values(), ("mean", "covariance_factor", "variance"))

EXAMPLE = {"mean": [1.0, -2.0], "covariance": [[2.0, 0.6], [0.6, 1.0]]}


class Fitted(Input):
    """How a Gaussian was estimated. It changes only `log_tail_probability`, which allows for the estimate's error."""

    count: Positive
    """The rows behind the estimate."""
    ddof: NotNegative
    """The divisor of the scatter was the count less this."""
    effective_count: Positive | None = None
    """What the rows are worth, if some had nulls. The tail then goes by this."""
    shrinkage: Fraction | None = None
    """The shrinkage of the correlations, if there was any."""
    gap_shrinkage: Fraction | None = None
    """How far they were shrunk before that, by filling nulls from a shrunk covariance."""
    correlation: Fraction | None = None
    """The root mean square of the correlations, if the shrinkage left nothing of them."""

    def given(self) -> GivenFitted:
        place = (self.effective_count or self.count).place
        counts = self.count.values, self.ddof.values, values_of(self.effective_count)
        shrunk = map(values_of, (self.shrinkage, self.gap_shrinkage, self.correlation))
        return GivenFitted(*counts, place, self.ddof.place, *shrunk)


class Gaussian(Named):
    """`mean` with one of the matrices or `variance`, or else `phi1` with `phi2`. Each may have a batch axis."""

    mean: Vector | None = None
    """(D)."""
    covariance: Matrix | None = None
    """(D, D), symmetric. It may be singular wherever the answer exists."""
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
    covariance_factor: Annotated[Tensor, Numbers("D" + RANK_AXIS)] | None = None
    """(D, R): W, where the covariance is W Wᵀ, plus any `variance` on its diagonal."""
    variance: Variances | None = None
    """(D): a diagonal covariance, or what is added to that of `covariance_factor`."""
    fitted: Fitted | None = None
    """As `fit` returned it."""

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        self.one_of(*_CHOICES, among=_FORM_FIELDS)
        return self

    def reorder(self, order: list[int]) -> None:
        if factor := self.covariance_cholesky or self.precision_cholesky:
            factor.order = np.array([order])
        else:
            super().reorder(order)

    def given(self) -> GivenGaussian:
        """Call it after `Shapes` has seen the request."""
        has_factor = self.covariance_factor is not None
        (name,) = ["covariance_factor"] if has_factor else self.__pydantic_fields_set__ & _FORMS.keys()
        form = _FORMS[name]
        vector, spread = getattr(self, FIELDS[form][0]), getattr(self, name)
        values, fitted = vector.values, self.fitted.given() if self.fitted else None
        if fitted and len(values) == 1:
            # `fitted` may be all that has the batch.
            values = np.broadcast_to(values, (batch_length(fitted), values.shape[1]))
        variance = values_of(self.variance) if has_factor else None
        return GivenGaussian(form, values, spread.values, spread.place, fitted, spread.order, variance)


def linear_if_low_rank(given: GivenGaussian) -> GivenGaussian:
    """For a route that needs no full matrix from a `covariance_factor`, if that has fewer columns than rows."""
    is_low_rank = given.form == "covariance_factor" and given.spread.shape[2] < given.dimension
    return given._replace(is_linear=True) if is_low_rank else given


FITTED = Fields(
    "FittedOut",
    "How a Gaussian was estimated.",
    count=Result("The rows behind the estimate.", always=True),
    ddof=Result("The divisor of the scatter was the count less this.", always=True),
    effective_count=Result("What the rows are worth, if some had nulls."),
    shrinkage=Result("The shrinkage of the correlations, if there was any, whether or not it was asked for."),
    gap_shrinkage=Result("How far they were shrunk before that, by filling nulls from a shrunk covariance."),
    correlation=Result("The root mean square of the correlations, if the shrinkage left nothing of them."),
)
GAUSSIAN = Fields(
    "GaussianOut",
    "The two fields of the form that was asked for. It is valid input as it stands.",
    names=NAMES,
    mean=Result("(D).", "D"),
    covariance=Result("(D, D).", "DD"),
    precision=Result("(D, D).", "DD"),
    phi1=Result("(D).", "D"),
    phi2=Result("(D, D).", "DD"),
    second_moment=Result("(D, D).", "DD"),
    covariance_cholesky=Result("(D, D), lower triangular.", "DD"),
    precision_cholesky=Result("(D, D), lower triangular.", "DD"),
    fitted=Result("Present if it came from `fit`.", fields=FITTED),
)
GAUSSIAN_RESULT = Fields(
    "GaussianResult", gaussian=Result("In the form that was asked for.", fields=GAUSSIAN, always=True)
)
