"""The vector node: x ~ N(mean, precision⁻¹)."""

from collections.abc import Collection
from typing import Annotated, Self

from pydantic import model_validator

from gaussnode.batching.items import batch_length
from gaussnode.beliefs.precision import Gammas
from gaussnode.engines.protocol import Array
from gaussnode.errors import refusal
from gaussnode.operations.answers import COST_RESULT, Fields, Result
from gaussnode.operations.estimate import PASS, Estimate, matrix_scratch, matrix_work
from gaussnode.operations.gaussians import EXAMPLE, GAUSSIAN, Form, Gaussian
from gaussnode.operations.jobs import vector_node as jobs
from gaussnode.operations.jobs.inputs import GivenGaussian, GivenPrecision, GivenWishart, MomentsOf
from gaussnode.operations.names import NAMES
from gaussnode.operations.route import Job, PairedRoute
from gaussnode.operations.schema import Input, Matrix, Number, PositiveVector
from gaussnode.operations.shapes import Shapes, shaped_like
from gaussnode.wire.fields import Numbers, NumbersOr, Tensor, describe_shape

_POINTS = [[0.5, -1.0], [2.0, -3.5], [0.0, 0.0]]
_WISHART_EXAMPLE = {"dof": 4.0, "inverse_scale": [[1.0, 0.0], [0.0, 1.0]]}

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
        return GivenWishart(self.dof.values, self.inverse_scale.values, self.inverse_scale.place, self.dof.place)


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


def _belief(belief: Tensor | Gaussian) -> jobs.GivenBelief:
    return belief.values if isinstance(belief, Tensor) else belief.given()


def _precision(belief: Tensor | PrecisionBelief) -> jobs.GivenMoments:
    if isinstance(belief, Tensor):
        return GivenPrecision(belief.values, belief.place)
    if belief.mean is None or belief.mean_log_det is None:
        return MomentsOf(belief.distribution())
    return GivenPrecision(belief.mean.values, belief.mean.place, belief.mean_log_det.values, belief.mean_log_det.place)


class NodeRequest(PairedRoute):
    x: Belief
    """(D), if observed; or a Gaussian."""
    weights: Annotated[Tensor, Numbers(batch_axes=2, sign="not_negative")] | None = None
    """In the shape of the costs, or one number. How many times each item's `cost_p` counts in sums."""

    def node(self) -> tuple[jobs.Node, Shapes]:
        all_pairs = self.is_all_pairs()
        shapes = Shapes(self, ["x"], all_pairs, apart=["weights"])
        weights = None if self.weights is None else _on_grid(self.weights, shapes)
        return jobs.Node(_belief(self.x), weights, all_pairs, shapes.columns.length, shapes["D"]), shapes


def _on_grid(weights: Tensor, shapes: Shapes) -> Array:
    values = weights.values
    shapes.numbers += values.size
    if not weights.batch_axes:
        return values[:, None]
    sides = [side for side in (shapes.rows, shapes.columns) if side.present] if shapes.all_pairs else [shapes.rows]
    if values.shape == (0,) and len(sides) == 2:
        values = weights.values = values.reshape(0, shapes.columns.length)
    if values.ndim != len(sides):
        wanted = describe_shape(tuple(side.length for side in sides))
        reason = f"This is {describe_shape(values.shape)}. Send {wanted}, as the costs are."
        raise refusal("shape_mismatch", reason, "/weights")
    for axis, side in enumerate(sides):
        side.join(weights, "/weights", axis=axis)
    if values.ndim == 2:
        return values
    return values[:, None] if sides[0] is shapes.rows else values[None]


def _estimate(
    node: jobs.Node, shapes: Shapes, parents: tuple[object, ...], results: int, matrices: int = 0
) -> Estimate:
    """`matrices` are those that the operation sums or makes, beside the ones that it reads."""
    dimension = node.dimension
    read = sum(map(jobs.matrices_in, (node.x, *parents)))
    dense = bool(read or matrices)
    work = (read + matrices) * 2 * matrix_work(dimension) + PASS * results
    work += shapes.items * dimension * (6 * PASS + 4 * dimension * dense)
    held = matrices + dense + node.all_pairs * sum(count for count in map(jobs.matrices_in, parents) if count > 1)
    scratch = held * matrix_scratch(dimension) + 6 * dimension * (shapes.columns.length if node.all_pairs else 1)
    return Estimate(dimension, shapes.numbers, results, work, scratch)


class _WholeNode(NodeRequest):
    mean: Belief
    """(D), if known; or a Gaussian."""
    precision: Precision
    """(D, D), if known; or a belief about it."""


class VectorCostRequest(_WholeNode):
    path, summary = "vector-node/cost", "The variational cost of the vector node"
    example = {"x": _POINTS, "mean": EXAMPLE, "precision": _WISHART_EXAMPLE}
    batch_axes = 2

    result = COST_RESULT

    def prepare(self) -> Job:
        node, shapes = self.node()
        parents = (_belief(self.mean), _precision(self.precision))
        estimate = _estimate(node, shapes, parents, shapes.result_numbers(self.outputs, {"total": 0}))
        return Job(estimate, jobs.cost, (node, *parents, self.outputs), shapes)


GAUSSIAN_MESSAGE = Fields(
    "GaussianMessage",
    "Natural parameters, with the batch axis of the belief that they go to.",
    names=NAMES,
    phi1=Result("(D).", "D", batch="own", always=True),
    phi2=Result("(D, D).", "DD", batch="own", always=True),
)
PRECISION_MESSAGE = Fields(
    "PrecisionMessage",
    "Natural parameters, with the batch axis of the precision.",
    phi1=Result("(D, D), paired with Λ.", "DD", batch="own", always=True),
    phi2=Result("Paired with ln|Λ|.", batch="own", always=True),
)


class MessagesRequest(_WholeNode):
    path, summary = "vector-node/messages", "The messages that the vector node sends"
    example = {"x": _POINTS, "mean": EXAMPLE, "precision": _WISHART_EXAMPLE}
    batch_axes = 0

    result = Fields(
        "MessagesResult",
        to_mean=Result("Summed over the items that share a mean.", fields=GAUSSIAN_MESSAGE),
        to_precision=Result("Summed over the items that share a precision.", fields=PRECISION_MESSAGE),
        to_x=Result("Summed over the items that share an x.", fields=GAUSSIAN_MESSAGE, default=False),
    )

    def prepare(self) -> Job:
        node, shapes = self.node()
        mean, precision = _belief(self.mean), _precision(self.precision)
        receivers = {"to_mean": mean, "to_precision": precision, "to_x": node.x}
        matrices = sum(batch_length(receivers[name]) for name in self.outputs)
        estimate = _estimate(node, shapes, (mean, precision), matrices * node.dimension * (node.dimension + 1), 1)

        return Job(estimate, jobs.messages, (node, mean, precision, set(self.outputs)), shapes)

    def shaped(self, path: str, value: Array, shapes: Shapes) -> Array:
        return shaped_like(getattr(self, path.partition("/")[0].removeprefix("to_")), value)


def _update_estimate(
    node: jobs.Node, shapes: Shapes, parent: object, prior: object, outputs: Collection[str]
) -> Estimate:
    count, dimension = batch_length(prior), node.dimension
    dense = isinstance(prior, GivenGaussian | GivenWishart) or "moments" in outputs
    results = count * len(outputs) * dimension * (dimension + 1 if dense else 2)
    estimate = _estimate(node, shapes, (parent,), results, int(dense))
    work = 2 * estimate.work + dense * count * 4 * matrix_work(dimension)
    return estimate._replace(work=work, scratch=estimate.scratch + 2 * results)


class VectorUpdateMeanRequest(NodeRequest):
    path, summary = "vector-node/update-mean", "The posterior of the vector node's mean"
    example = {"x": _POINTS, "precision": _WISHART_EXAMPLE, "prior": {"mean": [0.0, 0.0], "variance": [100.0, 100.0]}}

    precision: Precision
    """(D, D), if known; or a belief about it."""
    prior: Gaussian
    """The prior on the mean. Each of a batch gets the items that it pairs with."""
    form: Form = "covariance"

    result = Fields(
        "VectorUpdateMeanResult",
        "With the batch axis of the prior.",
        posterior=Result("The belief about the mean.", fields=GAUSSIAN),
        kl=Result("KL(posterior‖prior): the mean's share of a model's cost.", unbounded=True),
    )

    def prepare(self) -> Job:
        node, shapes = self.node()
        precision, prior = _precision(self.precision), self.prior.given()
        estimate = _update_estimate(node, shapes, precision, prior, ["posterior"])
        arguments = (node, precision, prior, self.form, self.outputs)
        return Job(estimate, jobs.update_mean, arguments, shapes)

    def shaped(self, path: str, value: Array, shapes: Shapes) -> Array:
        return shaped_like(self.prior, value)


PRECISION_POSTERIOR = Fields(
    "PrecisionPosterior",
    "In the family of the prior.",
    dof=Result("Wishart."),
    inverse_scale=Result("Wishart, (D, D).", "DD"),
    concentration=Result("Gammas, (D).", "D"),
    rate=Result("Gammas, (D).", "D"),
)
MOMENTS_OF_PRECISION = Fields(
    "PrecisionMoments",
    "All that the node needs of a precision.",
    mean=Result("(D, D): ⟨Λ⟩.", "DD", always=True),
    mean_log_det=Result("⟨ln|Λ|⟩.", always=True),
)


class UpdatePrecisionRequest(NodeRequest):
    path, summary = "vector-node/update-precision", "The posterior of the vector node's precision"
    example = {"x": _POINTS, "mean": EXAMPLE, "prior": _WISHART_EXAMPLE}

    mean: Belief
    """(D), if known; or a Gaussian."""
    prior: PrecisionPrior
    """The prior on the precision. Each of a batch gets the items that it pairs with."""

    result = Fields(
        "UpdatePrecisionResult",
        "With the batch axis of the prior.",
        posterior=Result("The belief about the precision.", fields=PRECISION_POSTERIOR),
        kl=Result("KL(posterior‖prior): the precision's share of a model's cost.", unbounded=True),
        moments=Result("Those of the posterior.", fields=MOMENTS_OF_PRECISION, default=False),
    )

    def prepare(self) -> Job:
        node, shapes = self.node()
        mean, prior = _belief(self.mean), self.prior.distribution()
        estimate = _update_estimate(node, shapes, mean, prior, {"posterior"} | {"moments"} & set(self.outputs))
        arguments = (node, mean, prior, self.outputs)
        return Job(estimate, jobs.update_precision, arguments, shapes)

    def shaped(self, path: str, value: Array, shapes: Shapes) -> Array:
        return shaped_like(self.prior, value)
