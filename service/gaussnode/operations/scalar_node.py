"""The scalar node: x ~ N(mean, exp(−log_precision))."""

from collections.abc import Callable
from operator import attrgetter
from typing import Annotated, Self

from pydantic import model_validator

from gaussnode.batching.blocks import Results
from gaussnode.engines.protocol import Array
from gaussnode.errors import Place
from gaussnode.operations.answers import COST_RESULT, Fields, Result
from gaussnode.operations.estimate import PASS, Estimate
from gaussnode.operations.jobs import scalar_node as jobs
from gaussnode.operations.route import BatchRoute, Job
from gaussnode.operations.schema import Input, NotNegative, Number, Positive, values_of
from gaussnode.operations.shapes import Shapes, is_batched, shaped_like
from gaussnode.wire.fields import Numbers, NumbersOr, Tensor

_NODE = {"x": {"mean": 1.0, "variance": 0.5}, "mean": 0.0, "log_precision": {"mean": 0.0, "variance": 0.2}}
_DATA = {"x": [0.3, -1.2, 0.8, 2.0], "prior": {"mean": 0.0, "variance": 4.0}}


class ScalarGaussian(Input):
    """A Gaussian over one number."""

    mean: Number
    """Its mean."""
    variance: Positive
    """Above 0."""


class MeanBelief(Input):
    """A belief about the node's mean."""

    mean: Number
    """Its mean."""
    variance: NotNegative
    """0 or more."""


class LogPrecisionBelief(Input):
    """A belief about the log-precision v: `mean` with `variance` or with `mean_exp`."""

    mean: Number
    """⟨v⟩."""
    variance: NotNegative | None = None
    """Var v, for a Gaussian belief."""
    mean_exp: Number | None = None
    """⟨exp v⟩, for any other. It is at least exp⟨v⟩."""

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        self.one_of(("variance",), ("mean_exp",), among=("variance", "mean_exp"))
        return self


AnyBelief = Tensor | ScalarGaussian | MeanBelief | LogPrecisionBelief
Mean = Annotated[Tensor | MeanBelief, NumbersOr(Numbers(), MeanBelief)]
LogPrecision = Annotated[Tensor | LogPrecisionBelief, NumbersOr(Numbers(), LogPrecisionBelief)]


def _belief(belief: AnyBelief) -> jobs.GivenScalar:
    if isinstance(belief, Tensor):
        return jobs.GivenScalar(belief.values)
    mean_exp = getattr(belief, "mean_exp", None)
    return jobs.GivenScalar(belief.mean.values, values_of(belief.variance), values_of(mean_exp))


class NodeRequest(BatchRoute):
    x: Annotated[Tensor | ScalarGaussian, NumbersOr(Numbers(), ScalarGaussian)]
    """A number, if observed; or a Gaussian."""
    weights: NotNegative | None = None
    """In the shape of the costs. How many times each item's `cost_p` counts in sums."""

    def job(self, mean: AnyBelief, v: AnyBelief, work: Callable[..., Results], results: int, passes: int = 30) -> Job:
        shapes, place = Shapes(self), getattr(getattr(v, "mean_exp", None), "place", Place(""))
        node = jobs.Node(_belief(self.x), _belief(mean), _belief(v), values_of(self.weights), place)
        numbers = results * shapes.items
        estimate = Estimate(1, shapes.numbers, numbers, shapes.items * passes * PASS, 3 * numbers)
        return Job(estimate, work, (node, self.outputs), shapes)


class _WholeNode(NodeRequest):
    mean: Mean
    """A number, if known; or a belief."""
    log_precision: LogPrecision
    """Minus the log of the variance of x: a number, if known; or a belief."""


class ScalarCostRequest(_WholeNode):
    path, summary = "scalar-node/cost", "The variational cost of the scalar node"
    example = _NODE

    result = COST_RESULT

    def prepare(self) -> Job:
        return self.job(self.mean, self.log_precision, jobs.cost, len(set(self.outputs) - {"total"}))


BELIEF_GRADIENT = Fields(
    "BeliefGradient",
    "The derivatives by the fields of a belief, each in the shape sent.",
    mean=Result("By `mean`.", batch="own", always=True),
    variance=Result("By `variance`.", batch="own"),
    mean_exp=Result("By `mean_exp`.", batch="own"),
)


class GradientsRequest(_WholeNode):
    path, summary = "scalar-node/gradients", "The derivatives of the scalar node's total cost"
    example = _NODE
    batch_axes = 0

    result = Fields(
        "GradientsResult",
        "The derivative of `total` by every number sent, in the structure and shape sent.",
        x=Result("By `x`.", batch="own", or_fields=BELIEF_GRADIENT),
        mean=Result("By `mean`.", batch="own", or_fields=BELIEF_GRADIENT),
        log_precision=Result("By `log_precision`.", batch="own", or_fields=BELIEF_GRADIENT),
    )

    def prepare(self) -> Job:
        return self.job(self.mean, self.log_precision, jobs.gradients, 2 * len(self.outputs))

    def shaped(self, path: str, value: Array, shapes: Shapes) -> Array:
        return shaped_like(attrgetter(path.replace("/", "."))(self), value)


SCALAR_POSTERIOR = Fields(
    "ScalarPosterior",
    "A Gaussian over one number.",
    mean=Result("Its mean.", always=True),
    variance=Result("Its variance.", always=True),
)
_UPDATED = {
    "posterior": Result("The updated belief.", fields=SCALAR_POSTERIOR),
    "kl": Result("KL(posterior‖prior): this parent's share of a model's cost.", unbounded=True),
}


class _Update(NodeRequest):
    prior: ScalarGaussian
    """The prior on what is updated. Each of a batch gets its own item."""

    def numbers_for_each(self) -> int:
        return is_batched(self.prior) * (len(self.outputs) + ("posterior" in self.outputs))

    def shaped(self, path: str, value: Array, shapes: Shapes) -> Array:
        return shaped_like(self.prior, value)


class ScalarUpdateMeanRequest(_Update):
    path, summary = "scalar-node/update-mean", "The posterior of the scalar node's mean"
    example = _DATA | {"log_precision": 0.0}

    log_precision: LogPrecision
    """Minus the log of the variance of x: a number, if known; or a belief."""

    result = Fields("ScalarUpdateMeanResult", "With the batch axis of the prior.", **_UPDATED)

    def prepare(self) -> Job:
        return self.job(self.prior, self.log_precision, jobs.update_mean, self.numbers_for_each())


class UpdateLogPrecisionRequest(_Update):
    path, summary = "scalar-node/update-log-precision", "The posterior of the scalar node's log-precision"
    example = _DATA | {"mean": 0.0}

    mean: Mean
    """A number, if known; or a belief."""

    result = Fields(
        "UpdateLogPrecisionResult",
        "The Gaussian that minimises `total` + `kl`, with the batch axis of the prior.",
        **_UPDATED,
        mean_exp=Result("⟨exp v⟩ under the posterior: the expected precision.", default=False),
    )

    def prepare(self) -> Job:
        passes = 200 if is_batched(self.prior) else 30
        return self.job(self.mean, self.prior, jobs.update_log_precision, self.numbers_for_each(), passes)
