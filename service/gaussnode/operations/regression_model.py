"""A regression model as it is returned and as it is sent back."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from gaussnode.errors import refusal
from gaussnode.models.regression import inputs, model, shape
from gaussnode.operations.answers import Fields, Result
from gaussnode.operations.categories import Categories, spans
from gaussnode.operations.gaussians import GAUSSIAN, Gaussian
from gaussnode.operations.iterative import Version, model_header
from gaussnode.operations.jobs.inputs import GivenGaussian
from gaussnode.operations.names import Names
from gaussnode.operations.schema import Input
from gaussnode.operations.shapes import Shapes
from gaussnode.wire.fields import Numbers, Tensor, invalid

Values = Annotated[Tensor, Numbers("D", batch_axes=0)]
Sizes = Annotated[Tensor, Numbers("D", batch_axes=0, sign="positive")]
Levels = Annotated[Names, Field(min_length=1)]
MOST_COMPONENTS = 16


class ColumnRange(Input):
    """What the fit saw of each column."""

    low: Values
    """The least value that was fitted."""
    high: Values
    """The greatest."""
    fill_below: Values
    """A value at or below this is taken as missing."""
    fill_above: Values
    """So is one at or above this."""


class RegressionInputs(Input):
    """The distribution of x, from which its gaps are filled."""

    centre: Values
    """(P): the median of each column."""
    width: Sizes
    """(P): its spread."""
    gaussian: Gaussian
    """Of (x − centre)/width."""


class NoiseEnds(Input):
    """How the noise depends on the mean's distance from the least and the greatest y."""

    y: Values
    """(2): those two values."""
    powers: Values
    """(2): the precision is multiplied by each distance to this power."""
    least: Values
    """(2): the least log of each distance."""
    most: Values
    """(2): the greatest."""
    blur: Sizes
    """(2): added to each squared distance, with the variance of the mean."""


class NoiseShape(Input):
    """The noise divided by its scale: a mixture of Gaussians whose mean is 0."""

    weights: Sizes
    """(K), adding up to 1."""
    means: Values
    """(K)."""
    variances: Sizes
    """(K)."""


class RegressionModel(Input):
    """As `fit` returned it."""

    kind: Literal["regression"] = "regression"
    """Which model this is."""
    version: Version = 1
    names: Names | None = None
    """The columns of x, if it was a table."""
    categories: dict[str, Levels] | None = None
    """The values of each text column among `names`. In its place, `weights` has a slope for each value."""
    z_names: Names | None = None
    """The columns of z, if it was a table."""
    z_categories: dict[str, Levels] | None = None
    """The values of each text column among `z_names`."""
    y_name: str | None = None
    """The name of y's column in a file, for `gaussnode apply`."""
    weights: Gaussian
    """(P + 1), intercept first."""
    noise_weights: Gaussian
    """(Q + 1), intercept first: the coefficients of the log-precision."""
    has_z: bool = False
    """Whether the fit had a `z` of its own."""
    tail_dof: Annotated[float, Field(gt=2, le=1e6)] | None = None
    """The degrees of freedom of the noise, if it has heavy tails. A `shape` refines it."""
    x_range: ColumnRange | None = None
    """(P) each."""
    z_range: ColumnRange | None = None
    """(Q) each, if the fit had a `z`."""
    z_centre: Values | None = None
    """(Q): what stands for a missing z."""
    inputs: RegressionInputs | None = None
    """The distribution of x."""
    ends: NoiseEnds | None = None
    """If the fit had no `z`."""
    log_variance_range: Values | None = None
    """(2): the least and greatest log of the noise's squared scale."""
    shape: NoiseShape | None = None
    """Unless `heavy_tails` was false."""

    @model_validator(mode="after")
    def _has_the_parts_of_its_version(self) -> Self:
        needed = {"x_range", "inputs", "log_variance_range", *(("z_range", "z_centre") if self.has_z else ("ends",))}
        for name in ("x_range", "z_range", "z_centre", "inputs", "ends", "log_variance_range", "shape"):
            is_sent = getattr(self, name) is not None
            if is_sent != (self.version > 1 and (name in needed or (name == "shape" and is_sent))):
                fault = "has no" if is_sent else "needs"
                reason = f"This version {self.version} model {fault} `{name}`. Send it as `fit` returned it."
                raise invalid(("invalid_request", reason, (name,)))
        return self

    def given(self) -> Any:
        """As a `Model` whose Gaussians are still to be read. One of version 1 just lacks the later parts."""
        weights, noise_weights = _gaussian(self.weights, "weights"), _gaussian(self.noise_weights, "noise_weights")
        columns, noise_columns = weights.vector.shape[1] - 1, noise_weights.vector.shape[1] - 1
        parts: dict[str, Any] = {"weights": weights, "noise_weights": noise_weights, "tail_dof": self.tail_dof}
        parts["categories"] = _spans(self.names, self.categories, "", columns)
        parts["z_categories"] = _spans(self.z_names, self.z_categories, "z_", noise_columns)
        for name, size in (("x_range", columns), ("z_range", noise_columns)):
            if sent := getattr(self, name):
                bounds = parts[name] = inputs.Range(*_arrays(sent, name, size))
                in_order = np.diff([bounds.fill_below, bounds.low, bounds.high, bounds.fill_above], axis=0) >= 0
                _require(in_order.all(), "fill_below, low, high and fill_above must be in that order.", name)
        if self.z_centre:
            parts["z_centre"] = _array(self.z_centre, "z_centre", noise_columns)
        if self.inputs:
            gaussian: Any = _gaussian(self.inputs.gaussian, "inputs/gaussian")
            _array(self.inputs.gaussian.mean or self.inputs.gaussian.phi1, "inputs/gaussian", columns)
            centre, width = (
                _array(getattr(self.inputs, name), f"inputs/{name}", columns) for name in ("centre", "width")
            )
            parts["inputs"] = model.Inputs(centre, width, gaussian)
        if self.ends:
            ends = parts["ends"] = model.Ends(*_arrays(self.ends, "ends", 2))
            _require(ends.y[0] <= ends.y[1] and (ends.least <= ends.most).all(), "The least must come first.", "ends")
        if self.log_variance_range:
            least, most = parts["log_variance_range"] = _array(self.log_variance_range, "log_variance_range", 2)
            _require(-700 < least <= most < 700, "These must ascend, within ±700.", "log_variance_range")
        if self.shape:
            size = min(self.shape.weights.values.size, MOST_COMPONENTS)
            shares, means, variances = parts["shape"] = shape.Shape(*_arrays(self.shape, "shape", size))
            with np.errstate(all="ignore"):
                is_centred = abs(shares @ means) <= 1e-6 * np.sqrt(shares @ (variances + means**2))
                is_whole = abs(shares.sum() - 1) < 1e-6
            _require(is_whole and is_centred, "The weights must add up to 1, and give a mean of 0.", "shape")
        return model.Model(**parts)


def _require(holds: bool | np.bool, reason: str, name: str) -> None:
    if not holds:
        raise refusal("out_of_range", f"{reason} Send the model as `fit` returned it.", f"/model/{name}")


def _spans(names: list[str] | None, categories: Categories | None, prefix: str, columns: int) -> list[slice]:
    found, width = spans(names or [], categories or {})
    if len(found) < len(categories or {}) or (names is not None and width != columns):
        reason = f"With `{prefix}categories`, these name {width} columns, and the model has {columns}. Name each once."
        raise refusal("shape_mismatch", reason, f"/model/{prefix}names")
    return found


def _gaussian(gaussian: Gaussian, name: str) -> GivenGaussian:
    if Shapes(gaussian, pointer=f"/model/{name}").rows.present:
        reason = "A model has one Gaussian here, with no batch axis. Send it as `fit` returned it."
        raise refusal("shape_mismatch", reason, f"/model/{name}")
    return gaussian.given()


def _array(tensor: Any, name: str, size: int) -> Any:
    if tensor.values.size != size:
        reason = f"This has {tensor.values.size} numbers, and the model needs {size}. Send it as `fit` returned it."
        raise refusal("shape_mismatch", reason, f"/model/{name}")
    return tensor.values[0]


def _arrays(part: Input, name: str, size: int) -> list[Any]:
    return [_array(tensor, f"{name}/{field}", size) for field, tensor in part]


def _described(part: type[Input], **special: Result) -> Fields:
    """A part in the answer, in the words that describe it in a request."""
    arrays = {name: Result(each.description or "", "D", always=True) for name, each in part.model_fields.items()}
    return Fields(f"{part.__name__}Out", part.__doc__ or "", **arrays | special)


def _result(name: str, **options: Any) -> Result:
    return Result(RegressionModel.model_fields[name].description or "", **options)


_RANGE = _described(ColumnRange)
_INPUTS = _described(RegressionInputs, gaussian=Result("Of (x − centre)/width.", fields=GAUSSIAN, always=True))
REGRESSION_MODEL = Fields(
    "RegressionModelOut",
    "The mean of y is (1, x)·weights, in the data's units. A Gaussian has `covariance`, or `covariance_cholesky` if "
    "columns far from their origin need the digits.",
    **model_header("regression"),
    names=_result("names", axes="D", item="Text"),
    categories=_result("categories", item="Categories"),
    z_names=_result("z_names", axes="D", item="Text"),
    z_categories=_result("z_categories", item="Categories"),
    weights=_result("weights", fields=GAUSSIAN, always=True),
    noise_weights=_result("noise_weights", fields=GAUSSIAN, always=True),
    has_z=_result("has_z", item="Boolean", always=True),
    tail_dof=_result("tail_dof"),
    x_range=_result("x_range", fields=_RANGE, always=True),
    z_range=_result("z_range", fields=_RANGE),
    z_centre=_result("z_centre", axes="Q"),
    inputs=_result("inputs", fields=_INPUTS, always=True),
    ends=_result("ends", fields=_described(NoiseEnds)),
    log_variance_range=_result("log_variance_range", axes="D", always=True),
    shape=_result("shape", fields=_described(NoiseShape)),
)
