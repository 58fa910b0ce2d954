"""The scalar node: x ~ N(mean, exp(−log_precision))."""

from collections.abc import Callable, Collection
from operator import attrgetter
from typing import Annotated, Literal, Self

from pydantic import model_validator

from gaussnode.errors import Place
from gaussnode.maths.arrays import refuse_items
from gaussnode.maths.engine import Engine, Results
from gaussnode.maths.nodes import scalar
from gaussnode.operations.operation import PASS, Estimate, Job, Operation
from gaussnode.operations.schema import (
    OUTPUTS,
    CostOutputs,
    CostResult,
    Input,
    LogOut,
    NotNegative,
    Number,
    NumberOut,
    Out,
    Positive,
    Schema,
    by_default,
    values_of,
)
from gaussnode.operations.shapes import Shapes, is_batched
from gaussnode.wire.fields import Numbers, NumbersOr, Result, Tensor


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


def _belief(belief: AnyBelief) -> scalar.Belief:
    if isinstance(belief, Tensor):
        return scalar.Belief(belief.values)
    return scalar.Belief(belief.mean.values, values_of(belief.variance), values_of(getattr(belief, "mean_exp", None)))


class NodeRequest(Input):
    x: Annotated[Tensor | ScalarGaussian, NumbersOr(Numbers(), ScalarGaussian)]
    """A number, if observed; or a Gaussian."""
    weights: NotNegative | None = None
    """In the shape of the costs. How many times each item's `cost_p` counts in sums."""


def _job(
    request: NodeRequest,
    mean: AnyBelief,
    log_precision: AnyBelief,
    formula: Callable[..., Results],
    outputs: Collection[str],
    finish: Callable[[Shapes, Results], Results],
    sizes: dict[str, int],
    passes: int = 30,
) -> Job:
    shapes = Shapes(request)
    node = scalar.Node(_belief(request.x), _belief(mean), _belief(log_precision), values_of(request.weights))
    mean_exp = getattr(log_precision, "mean_exp", None)

    def checked(engine: Engine, node: scalar.Node) -> Results:
        if mean_exp is not None:
            _require_possible(engine, node.log_precision, mean_exp.place)
        return formula(engine, node, outputs)

    results = shapes.result_numbers(outputs, sizes)
    estimate = Estimate(1, shapes.numbers, results, shapes.items * passes * PASS, 3 * results)
    return Job(estimate, checked, (node,), lambda results: finish(shapes, results))


def _require_possible(engine: Engine, belief: scalar.Belief, place: Place) -> None:
    """By Jensen's inequality ⟨exp v⟩ ≥ exp⟨v⟩. The slack is for values that went through float32."""
    xp, mean = engine.xp, belief.mean
    possible = xp.log(belief.mean_exp) >= mean - 2e-7 * (1 + xp.abs(mean))
    reason = "`mean_exp` is below exp(mean), which no distribution allows. Send ⟨exp v⟩, or `variance` instead."
    refuse_items(engine, ~possible, place, "out_of_range", reason)


class _WholeNode(NodeRequest):
    mean: Mean
    """A number, if known; or a belief."""
    log_precision: LogPrecision
    """Minus the log of the variance of x: a number, if known; or a belief."""


class ScalarCostRequest(_WholeNode):
    outputs: CostOutputs = by_default("cost_p", "cost_q", "cost", "total")


def prepare_cost(request: ScalarCostRequest) -> Job:
    return _job(request, request.mean, request.log_precision, scalar.cost, request.outputs, Shapes.finish, {"total": 0})


class GradientsRequest(_WholeNode):
    outputs: Annotated[list[Literal["x", "mean", "log_precision"]], OUTPUTS] = by_default("x", "mean", "log_precision")


Derivative = Annotated[Out, Result(batch="own")]


class BeliefGradient(Schema):
    """The derivatives by the fields of a belief, each in the shape sent."""

    mean: Derivative
    """By `mean`."""
    variance: Derivative = None
    """By `variance`."""
    mean_exp: Derivative = None
    """By `mean_exp`."""


class GradientsResult(Schema):
    """The derivative of `total` by every number sent, in the structure and shape sent."""

    x: Derivative | BeliefGradient = None
    """By `x`."""
    mean: Derivative | BeliefGradient = None
    """By `mean`."""
    log_precision: Derivative | BeliefGradient = None
    """By `log_precision`."""


def prepare_gradients(request: GradientsRequest) -> Job:
    def finish(_: Shapes, results: Results) -> Results:
        sent = {path: attrgetter(path.replace("/", "."))(request) for path in results}
        return {path: value if sent[path].batch_axes else value[0, ...] for path, value in results.items()}

    sizes = dict.fromkeys(("x", "mean", "log_precision"), 2)
    return _job(request, request.mean, request.log_precision, scalar.gradients, request.outputs, finish, sizes)


class ScalarPosterior(Schema):
    """A Gaussian over one number."""

    mean: NumberOut
    """Its mean."""
    variance: NumberOut
    """Its variance."""


class ScalarUpdateMeanRequest(NodeRequest):
    log_precision: LogPrecision
    """Minus the log of the variance of x: a number, if known; or a belief."""
    prior: ScalarGaussian
    """The prior on the mean. Each of a batch gets its own item."""
    outputs: Annotated[list[Literal["posterior", "kl"]], OUTPUTS] = by_default("posterior", "kl")


class ScalarUpdateMeanResult(Schema):
    """With the batch axis of the prior."""

    posterior: ScalarPosterior | None = None
    """The updated belief."""
    kl: LogOut = None
    """KL(posterior‖prior): this parent's share of a model's cost."""


def _update(prior: ScalarGaussian) -> tuple[Callable[[Shapes, Results], Results], dict[str, int]]:
    """How to finish an update, and the numbers that each item adds to its result."""
    batched = is_batched(prior)

    def finish(_: Shapes, results: Results) -> Results:
        return results if batched else {path: value[0, ...] for path, value in results.items()}

    return finish, {"posterior": 2 * batched, "kl": batched, "mean_exp": batched}


def prepare_update_mean(request: ScalarUpdateMeanRequest) -> Job:
    parents = (request.prior, request.log_precision)
    return _job(request, *parents, scalar.update_mean, request.outputs, *_update(request.prior))


class UpdateLogPrecisionRequest(NodeRequest):
    mean: Mean
    """A number, if known; or a belief."""
    prior: ScalarGaussian
    """The prior on the log-precision. Each of a batch gets its own item."""
    outputs: Annotated[list[Literal["posterior", "kl", "mean_exp"]], OUTPUTS] = by_default("posterior", "kl")


class UpdateLogPrecisionResult(ScalarUpdateMeanResult):
    """The Gaussian that minimises `total` + `kl`, with the batch axis of the prior."""

    mean_exp: NumberOut = None
    """⟨exp v⟩ under the posterior: the expected precision."""


def prepare_update_log_precision(request: UpdateLogPrecisionRequest) -> Job:
    formula, passes = scalar.update_log_precision, 200 if is_batched(request.prior) else 30
    return _job(request, request.mean, request.prior, formula, request.outputs, *_update(request.prior), passes)


_NODE = {"x": {"mean": 1.0, "variance": 0.5}, "mean": 0.0, "log_precision": {"mean": 0.0, "variance": 0.2}}
_DATA = {"x": [0.3, -1.2, 0.8, 2.0], "prior": {"mean": 0.0, "variance": 4.0}}
OPERATIONS = (
    Operation(
        "scalar-node/cost",
        "The variational cost of the scalar node",
        ScalarCostRequest,
        CostResult,
        prepare_cost,
        _NODE,
    ),
    Operation(
        "scalar-node/gradients",
        "The derivatives of the scalar node's total cost",
        GradientsRequest,
        GradientsResult,
        prepare_gradients,
        _NODE,
        batch_axes=0,
    ),
    Operation(
        "scalar-node/update-mean",
        "The posterior of the scalar node's mean",
        ScalarUpdateMeanRequest,
        ScalarUpdateMeanResult,
        prepare_update_mean,
        _DATA | {"log_precision": 0.0},
    ),
    Operation(
        "scalar-node/update-log-precision",
        "The posterior of the scalar node's log-precision",
        UpdateLogPrecisionRequest,
        UpdateLogPrecisionResult,
        prepare_update_log_precision,
        _DATA | {"mean": 0.0},
    ),
)
