"""The vector node: x ~ N(mean, precision⁻¹)."""

from collections.abc import Collection
from typing import Annotated, Literal, Self

from pydantic import model_validator

from gaussnode.errors import refusal
from gaussnode.maths.engine import Array, Results
from gaussnode.maths.gaussian.forms import GivenGaussian
from gaussnode.maths.nodes import vector
from gaussnode.maths.nodes.precision import Gammas, GivenPrecision, GivenWishart
from gaussnode.maths.rows import batch_length
from gaussnode.operations.gaussians import (
    EXAMPLE,
    Form,
    Gaussian,
    GaussianOut,
    given_wishart,
    matrix_scratch,
    matrix_work,
)
from gaussnode.operations.operation import PASS, Estimate, Job, Operation
from gaussnode.operations.schema import (
    OUTPUTS,
    CostOutputs,
    CostResult,
    Input,
    LogOut,
    Matrix,
    MatrixOut,
    Number,
    NumberOut,
    Out,
    Pairing,
    PositiveVector,
    Schema,
    VectorOut,
    by_default,
)
from gaussnode.operations.shapes import Shapes, is_batched
from gaussnode.wire.fields import Numbers, NumbersOr, Result, Tensor, describe_shape

_WISHART, _GAMMAS, _MOMENTS = ("dof", "inverse_scale"), ("concentration", "rate"), ("mean", "mean_log_det")


class PrecisionPrior(Input):
    """A Wishart, or Gammas on the diagonal."""

    dof: Number | None = None
    """Wishart: the degrees of freedom, above D − 1."""
    inverse_scale: Matrix | None = None
    """Wishart, (D, D): the expected precision is `dof` times its inverse."""
    concentration: PositiveVector | None = None
    """Gammas, (D): the expected precision is this over `rate`."""
    rate: PositiveVector | None = None
    """Gammas, (D)."""

    @model_validator(mode="after")
    def _has_one_family(self) -> Self:
        self.one_of(_WISHART, _GAMMAS, among=_WISHART + _GAMMAS)
        return self

    def distribution(self) -> GivenWishart | Gammas:
        if self.concentration is not None and self.rate is not None:
            return Gammas(self.concentration.values, self.rate.values)
        assert self.dof is not None
        assert self.inverse_scale is not None
        return given_wishart(self.dof, self.inverse_scale)


class PrecisionBelief(PrecisionPrior):
    """A Wishart, Gammas on the diagonal, or the two moments of any distribution."""

    mean: Matrix | None = None
    """Moments, (D, D): ⟨Λ⟩."""
    mean_log_det: Number | None = None
    """Moments: ⟨ln|Λ|⟩."""

    @model_validator(mode="after")
    def _has_one_family(self) -> Self:
        self.one_of(_WISHART, _GAMMAS, _MOMENTS, among=_WISHART + _GAMMAS + _MOMENTS)
        return self


Belief = Annotated[Tensor | Gaussian, NumbersOr(Numbers("D"), Gaussian)]
Precision = Annotated[Tensor | PrecisionBelief, NumbersOr(Numbers("DD"), PrecisionBelief)]


def _belief(belief: Tensor | Gaussian) -> vector.GivenBelief:
    return belief.values if isinstance(belief, Tensor) else belief.given()


def _precision(belief: Tensor | PrecisionBelief) -> vector.GivenExpected:
    if isinstance(belief, Tensor):
        return GivenPrecision(belief.values, belief.place)
    if belief.mean is None or belief.mean_log_det is None:
        return belief.distribution()
    return GivenPrecision(belief.mean.values, belief.mean.place, belief.mean_log_det.values, belief.mean_log_det.place)


class NodeRequest(Input):
    x: Belief
    """(D), if observed; or a Gaussian."""
    weights: Annotated[Tensor, Numbers(batch_axes=2, sign="not_negative")] | None = None
    """In the shape of the costs, or one number. How many times each item's `cost_p` counts in sums."""
    pairing: Pairing = "elementwise"

    def node(self) -> tuple[vector.Node, Shapes]:
        all_pairs = self.pairing == "all"
        shapes = Shapes(self, ["x"], all_pairs, apart=["weights"])
        weights = None if self.weights is None else _on_grid(self.weights, shapes)
        return vector.Node(_belief(self.x), weights, all_pairs, shapes.columns.length, shapes["D"]), shapes


def _on_grid(weights: Tensor, shapes: Shapes) -> Array:
    values = weights.values
    shapes.numbers += values.size
    if not weights.batch_axes:
        return values[:, None]
    sides = [side for side in (shapes.rows, shapes.columns) if side.present] if shapes.all_pairs else [shapes.rows]
    if values.shape == (0,) and len(sides) == 2:
        values = values.reshape(0, shapes.columns.length)
    if values.ndim != len(sides):
        wanted = describe_shape(tuple(side.length for side in sides))
        raise refusal(
            "shape_mismatch", f"This is {describe_shape(values.shape)}. Send {wanted}, as the costs are.", "/weights"
        )
    for side, length in zip(sides, values.shape, strict=True):
        side.join(length, "/weights")
    if values.ndim == 2:
        return values
    return values[:, None] if sides[0] is shapes.rows else values[None]


def _estimate(
    node: vector.Node, shapes: Shapes, parents: tuple[object, ...], results: int, matrices: int = 0
) -> Estimate:
    """`matrices` are those that the operation sums or makes, beside the ones that it reads."""
    dimension = node.dimension
    given = [each for each in (node.x, *parents) if vector.holds_matrices(each)]
    read = sum(1 if each.shared else batch_length(each) for each in given)
    dense = bool(read or matrices)
    work = (read + matrices) * 2 * matrix_work(dimension) + PASS * results
    work += shapes.items * dimension * (6 * PASS + 4 * dimension * dense)
    held = (
        matrices
        + dense
        + node.all_pairs * sum(batch_length(each) for each in given if each is not node.x and not each.shared)
    )
    scratch = held * matrix_scratch(dimension) + 6 * dimension * (shapes.columns.length if node.all_pairs else 1)
    return Estimate(dimension, shapes.numbers, results, work, scratch)


def _for_belief(results: Results, belief: object) -> Results:
    return results if is_batched(belief) else {path: value[0, ...] for path, value in results.items()}


class _WholeNode(NodeRequest):
    mean: Belief
    """(D), if known; or a Gaussian."""
    precision: Precision
    """(D, D), if known; or a belief about it."""


class VectorCostRequest(_WholeNode):
    outputs: CostOutputs = by_default("cost_p", "cost_q", "cost", "total")


def prepare_cost(request: VectorCostRequest) -> Job:
    node, shapes = request.node()
    parents = (_belief(request.mean), _precision(request.precision))
    estimate = _estimate(node, shapes, parents, shapes.result_numbers(request.outputs, {"total": 0}))

    def finish(results: Results) -> Results:
        if not node.all_pairs:
            results = {name: value[:, 0] if value.ndim else value for name, value in results.items()}
        return shapes.finish(results)

    return Job(estimate, vector.cost, (node, *parents, request.outputs), finish)


class MessagesRequest(_WholeNode):
    outputs: Annotated[list[Literal["to_mean", "to_precision", "to_x"]], OUTPUTS] = by_default(
        "to_mean", "to_precision"
    )


class GaussianMessage(Schema):
    """Natural parameters, with the batch axis of the belief that they go to."""

    phi1: Annotated[Out, Result("D", batch="own")]
    """(D)."""
    phi2: Annotated[Out, Result("DD", batch="own")]
    """(D, D)."""


class PrecisionMessage(Schema):
    """Natural parameters, with the batch axis of the precision."""

    phi1: Annotated[Out, Result("DD", batch="own")]
    """(D, D), paired with Λ."""
    phi2: Annotated[Out, Result(batch="own")]
    """Paired with ln|Λ|."""


class MessagesResult(Schema):
    to_mean: GaussianMessage | None = None
    """Summed over the items that share a mean."""
    to_precision: PrecisionMessage | None = None
    """Summed over the items that share a precision."""
    to_x: GaussianMessage | None = None
    """Summed over the items that share an x."""


def prepare_messages(request: MessagesRequest) -> Job:
    node, shapes = request.node()
    mean, precision = _belief(request.mean), _precision(request.precision)
    receivers = {"to_mean": mean, "to_precision": precision, "to_x": node.x}
    matrices = sum(batch_length(receivers[name]) for name in request.outputs)
    estimate = _estimate(node, shapes, (mean, precision), matrices * node.dimension * (node.dimension + 1), 1)

    def finish(results: Results) -> Results:
        batched: dict[str, bool] = {
            name: is_batched(getattr(request, name.removeprefix("to_"))) for name in request.outputs
        }
        return {path: value if batched[path.partition("/")[0]] else value[0, ...] for path, value in results.items()}

    return Job(estimate, vector.messages, (node, mean, precision, set(request.outputs)), finish)


class VectorUpdateMeanRequest(NodeRequest):
    precision: Precision
    """(D, D), if known; or a belief about it."""
    prior: Gaussian
    """The prior on the mean. Each of a batch gets the items that it pairs with."""
    form: Form = "covariance"
    outputs: Annotated[list[Literal["posterior", "kl"]], OUTPUTS] = by_default("posterior", "kl")


class VectorUpdateMeanResult(Schema):
    """With the batch axis of the prior."""

    posterior: GaussianOut | None = None
    """The belief about the mean."""
    kl: LogOut = None
    """KL(posterior‖prior): the mean's share of a model's cost."""


def _update_estimate(
    node: vector.Node, shapes: Shapes, parent: object, prior: object, outputs: Collection[str]
) -> Estimate:
    count, dimension = batch_length(prior), node.dimension
    dense = isinstance(prior, GivenGaussian | GivenWishart) or "moments" in outputs
    results = count * len(outputs) * dimension * (dimension + 1 if dense else 2)
    estimate = _estimate(node, shapes, (parent,), results, int(dense))
    work = 2 * estimate.work + dense * count * 4 * matrix_work(dimension)
    return estimate._replace(work=work, scratch=estimate.scratch + 2 * results)


def prepare_update_mean(request: VectorUpdateMeanRequest) -> Job:
    node, shapes = request.node()
    precision, prior = _precision(request.precision), request.prior.given()
    estimate = _update_estimate(node, shapes, precision, prior, ["posterior"])
    arguments = (node, precision, prior, request.form, request.outputs)
    return Job(estimate, vector.update_mean, arguments, lambda results: _for_belief(results, request.prior))


class UpdatePrecisionRequest(NodeRequest):
    mean: Belief
    """(D), if known; or a Gaussian."""
    prior: PrecisionPrior
    """The prior on the precision. Each of a batch gets the items that it pairs with."""
    outputs: Annotated[list[Literal["posterior", "kl", "moments"]], OUTPUTS] = by_default("posterior", "kl")


class PrecisionPosterior(Schema):
    """In the family of the prior."""

    dof: NumberOut = None
    """Wishart."""
    inverse_scale: MatrixOut = None
    """Wishart, (D, D)."""
    concentration: VectorOut = None
    """Gammas, (D)."""
    rate: VectorOut = None
    """Gammas, (D)."""


class PrecisionMoments(Schema):
    """All that the node needs of a precision."""

    mean: MatrixOut
    """(D, D): ⟨Λ⟩."""
    mean_log_det: NumberOut
    """⟨ln|Λ|⟩."""


class UpdatePrecisionResult(Schema):
    """With the batch axis of the prior."""

    posterior: PrecisionPosterior | None = None
    """The belief about the precision."""
    kl: LogOut = None
    """KL(posterior‖prior): the precision's share of a model's cost."""
    moments: PrecisionMoments | None = None
    """Those of the posterior."""


def prepare_update_precision(request: UpdatePrecisionRequest) -> Job:
    node, shapes = request.node()
    mean, prior = _belief(request.mean), request.prior.distribution()
    estimate = _update_estimate(node, shapes, mean, prior, {"posterior"} | {"moments"} & set(request.outputs))
    arguments = (node, mean, prior, request.outputs)
    return Job(estimate, vector.update_precision, arguments, lambda results: _for_belief(results, request.prior))


_POINTS = [[0.5, -1.0], [2.0, -3.5], [0.0, 0.0]]
_WISHART_EXAMPLE = {"dof": 4.0, "inverse_scale": [[1.0, 0.0], [0.0, 1.0]]}
OPERATIONS = (
    Operation(
        "vector-node/cost",
        "The variational cost of the vector node",
        VectorCostRequest,
        CostResult,
        prepare_cost,
        {"x": _POINTS, "mean": EXAMPLE, "precision": _WISHART_EXAMPLE},
        batch_axes=2,
    ),
    Operation(
        "vector-node/messages",
        "The messages that the vector node sends",
        MessagesRequest,
        MessagesResult,
        prepare_messages,
        {"x": _POINTS, "mean": EXAMPLE, "precision": _WISHART_EXAMPLE},
        batch_axes=0,
    ),
    Operation(
        "vector-node/update-mean",
        "The posterior of the vector node's mean",
        VectorUpdateMeanRequest,
        VectorUpdateMeanResult,
        prepare_update_mean,
        {"x": _POINTS, "precision": _WISHART_EXAMPLE, "prior": {"mean": [0.0, 0.0], "variance": [100.0, 100.0]}},
    ),
    Operation(
        "vector-node/update-precision",
        "The posterior of the vector node's precision",
        UpdatePrecisionRequest,
        UpdatePrecisionResult,
        prepare_update_precision,
        {"x": _POINTS, "mean": EXAMPLE, "prior": _WISHART_EXAMPLE},
    ),
)
