"""Whole series under a linear Gaussian model: the Kalman filter, the smoother, and the fit."""

from typing import Annotated, Any, ClassVar, Self, get_args

from pydantic import Field, model_validator

from gaussnode.batching.blocks import Results, Runner
from gaussnode.compiling import Kernel
from gaussnode.errors import refusal
from gaussnode.models.series.backward import SMOOTH
from gaussnode.models.series.chain import Plan
from gaussnode.models.series.forward import FILTER
from gaussnode.models.series.likelihood import How
from gaussnode.models.series.score import SCORE
from gaussnode.models.series.system import NOISES
from gaussnode.operations.answers import Fields, Result
from gaussnode.operations.estimate import PASS, Estimate, matrix_work
from gaussnode.operations.gaussians import Gaussian
from gaussnode.operations.iterative import PROGRESS, FitRequest
from gaussnode.operations.jobs import series
from gaussnode.operations.names import NAMES
from gaussnode.operations.route import BatchRoute, Job
from gaussnode.operations.schema import WHOLE, Input
from gaussnode.operations.shapes import Shapes
from gaussnode.wire.fields import Numbers, Tensor, invalid

# What a step costs beside its arithmetic, and what Python spends on each series, as operations.
STEP_WORK, SERIES_WORK = 100 * PASS, 100_000
# The evaluations of the likelihood that a fit makes for each of its typical sweeps.
SWEEP_EVALUATIONS = 2


class System(Input):
    """The fields that do not change with time. Each may have a batch axis."""

    transition: Annotated[Tensor, Numbers("DD")] | None = None
    """(D, D): the next state is transition·x + transition_offset + noise."""
    transition_noise: Annotated[Tensor, Numbers("DD")] | None = None
    """(D, D): the covariance of that noise. It may be singular."""
    transition_offset: Annotated[Tensor, Numbers("D")] | None = None
    """(D), such as the effect of a control. With `times`, it is per unit of time."""
    drift: Annotated[Tensor, Numbers("DD")] | None = None
    """(D, D), with `times` and in place of `transition`: dx = drift·x dt + noise."""
    diffusion: Annotated[Tensor, Numbers("DD")] | None = None
    """(D, D), in place of `transition_noise`: the covariance of that noise per unit of time."""
    observation: Annotated[Tensor, Numbers("MD")] | None = None
    """(M, D): y is observation·x + observation_offset + noise."""
    observation_noise: Annotated[Tensor, Numbers("MM")] | None = None
    """(M, M): the covariance of that noise. It may be singular."""
    observation_variance: Annotated[Tensor, Numbers("M", sign="not_negative")] | None = None
    """(M), in place of `observation_noise`, for independent noise."""
    observation_offset: Annotated[Tensor, Numbers("M")] | None = None
    """(M)."""


class Varying(Input):
    """The fields of `system` that change with time. N is T + `horizon`, and a transition leads from t to t + 1."""

    transition: Annotated[Tensor, Numbers("NDD")] | None = None
    """(N, D, D)."""
    transition_noise: Annotated[Tensor, Numbers("NDD")] | None = None
    """(N, D, D)."""
    transition_offset: Annotated[Tensor, Numbers("ND")] | None = None
    """(N, D)."""
    drift: Annotated[Tensor, Numbers("NDD")] | None = None
    """(N, D, D)."""
    diffusion: Annotated[Tensor, Numbers("NDD")] | None = None
    """(N, D, D)."""
    observation: Annotated[Tensor, Numbers("NMD")] | None = None
    """(N, M, D)."""
    observation_noise: Annotated[Tensor, Numbers("NMM", missing=True)] | None = None
    """(N, M, M). The row and column of a null reading may be null."""
    observation_variance: Annotated[Tensor, Numbers("NM", missing=True, sign="not_negative")] | None = None
    """(N, M). That of a null reading may be null."""
    observation_offset: Annotated[Tensor, Numbers("NM")] | None = None
    """(N, M)."""


class Learn(Input):
    """How to estimate each field: every entry, the diagonal entries that were not sent as 0, or a multiple."""

    transition: How | None = None
    """Needs `initial`."""
    transition_noise: How | None = None
    """The covariance."""
    transition_offset: How | None = None
    """A vector is its own diagonal."""
    drift: How | None = None
    """Needs `initial`."""
    diffusion: How | None = None
    """The covariance per unit of time."""
    observation: How | None = None
    """Needs `initial`."""
    observation_noise: How | None = None
    """The covariance."""
    observation_variance: How | None = None
    """A vector is its own diagonal."""
    observation_offset: How | None = None
    """A vector is its own diagonal."""


def _sent(part: Input | None) -> dict[str, Any]:
    return {name: value for name, value in vars(part).items() if value is not None} if part else {}


def _axes(name: str) -> str:
    array, _ = get_args(System.model_fields[name].annotation)
    return str(array.__metadata__[0].axes)


_LEVEL = {"transition": [[1.0]], "transition_noise": [[0.5]], "observation": [[1.0]], "observation_variance": [2.0]}


class SeriesRoute(BatchRoute):
    cpu_only = True
    loops: ClassVar[tuple[Kernel, ...]]

    y: Annotated[Tensor, Numbers("TM", missing=True)]
    """(T, M): the readings. A null is a gap in that coordinate; pad shorter series of a batch with them."""
    system: System = System()
    """The model's fields that do not change with time."""
    varying: Varying | None = None
    """Those that do. A field is in one or the other."""
    initial: Gaussian | None = None
    """The state at the first reading, which may be singular. Without it, nothing is assumed: the start is diffuse."""
    times: Annotated[Tensor, Numbers("N")] | None = None
    """(T + horizon), not decreasing: the time of each step, for a system with `drift` and `diffusion`."""
    horizon: Annotated[int, Field(ge=0, lt=2**53), WHOLE] = 0
    """The steps past the readings to forecast."""

    @model_validator(mode="after")
    def _has_each_field_once(self) -> Self:
        constant, varying = _sent(self.system), _sent(self.varying)
        paths = {name: ("system" if name in constant else "varying", name) for name in constant | varying}
        for name in filter(constant.__contains__, varying):
            raise invalid(
                ("invalid_request", "This is in `system` too. Send it in one or the other.", ("varying", name))
            )
        regular, irregular = ("transition", "transition_noise"), ("drift", "diffusion")
        needed, unused = (regular, irregular) if self.times is None else (irregular, regular)
        for name in filter(paths.__contains__, unused):
            reason = "Send `drift` and `diffusion` with `times`, or `transition` and `transition_noise` with none."
            raise invalid(
                ("invalid_request", reason, paths[name] if self.times or paths.keys() & set(needed) else ("times",))
            )
        for name in (*needed, "observation"):
            if name not in paths:
                raise invalid(("invalid_request", f"Send `{name}`, here or in `varying`.", ("system", name)))
        if ("observation_noise" in paths) == ("observation_variance" in paths):
            reason = "Send exactly one of `observation_noise` and `observation_variance`, here or in `varying`."
            raise invalid(("invalid_request", reason, ("system",)))
        return self

    def given(self) -> tuple[Shapes, series.Given]:
        shapes, varying = Shapes(self), _sent(self.varying)
        if shapes.lengths.get("N", steps := shapes["T"] + self.horizon) != steps:
            reason = f"This has {shapes['N']} steps. Send T + horizon = {steps}: one for each row of y and step ahead."
            raise refusal("shape_mismatch", reason, next(iter(varying.values())).place.pointer if varying else "/times")
        fields = [
            series.GivenField(
                name, each.values if name in varying else each.values[:, None], each.place, each.has_missing
            )
            for name, each in (_sent(self.system) | varying).items()
        ]
        times = series.GivenTimes(self.times.values, self.times.place) if self.times else None
        initial = series.GivenInitial(self.initial.given()) if self.initial else None
        plan = Plan(shapes["D"], shapes["M"])
        return shapes, series.Given(self.y.values, self.y.place, times, initial, tuple(fields), plan)

    def pass_work(self, given: series.Given) -> int:
        """Of one step of the filter."""
        (states, readings), names = given.plan, {each.name: each for each in given.fields}
        work = STEP_WORK * (1 + readings) + 8 * states**2 * (states + readings)
        if noise := names.get("observation_noise"):
            work += 4 * readings**2 * (1 + (readings + states) * (self.y.has_missing or noise.values.shape[1] > 1))
        varying = [each.values.shape[-1] for each in given.fields if each.name in NOISES and each.values.shape[1] > 1]
        return work + sum(20 * matrix_work(size) for size in varying) + 60 * matrix_work(states) * bool(self.times)

    def estimate(self, shapes: Shapes, given: series.Given, results: int, work: float, scratch: int) -> Estimate:
        """From the `results` and `work` of one item."""
        work += SERIES_WORK + 3 * matrix_work(given.plan.states)
        work = shapes.items * work + sum(PASS * each.values.size * each.values.shape[-1] for each in given.fields)
        return Estimate(max(given.plan), shapes.numbers, shapes.items * results, work, scratch)


def _readings(name: str, description: str, axis: str) -> Fields:
    return Fields(
        name,
        description,
        mean=Result("Of each reading.", f"{axis}M", item="MaybeNumber", always=True),
        variance=Result("Of each reading, its noise included.", f"{axis}M", item="MaybeNumber", always=True),
    )


NEXT = Fields(
    "NextOut",
    "A Gaussian, to send as `initial` with the next readings.",
    names=NAMES,
    mean=Result("(D).", "D", always=True),
    covariance_cholesky=Result("(D, D), lower triangular, with no negative diagonal.", "DD", always=True),
)
FORECAST = _readings("ForecastOut", "Each is (horizon, M).", "H")
PREDICTED = _readings("PredictedOut", "Each is (T, M).", "T")
LOG_LIKELIHOOD = Result("ln p(y), or ln ∫ p(y | x₀) dx₀ with no `initial`.", unbounded=True)


def _tracked(name: str, given: str) -> Fields:
    return Fields(
        name,
        "A number that the readings so far leave undetermined is null.",
        log_likelihood=LOG_LIKELIHOOD,
        mean=Result(f"(T, D): of each state, given {given}.", "TD", item="MaybeNumber"),
        variance=Result("(T, D): of the same.", "TD", item="MaybeNumber"),
        covariance=Result("(T, D, D): of the same.", "TDD", item="MaybeNumber", default=False),
        next=Result("The state a step after the last reading; with `times`, at the last reading.", fields=NEXT),
        forecast=Result("The readings to come, if `horizon` is above 0.", fields=FORECAST),
        predicted=Result("Each reading, from the earlier steps.", fields=PREDICTED, default=False),
        log_tail_probability=Result(
            "(T): the log of the chance of a step this far from its prediction, or further. 0 at a gap.",
            "T",
            unbounded=True,
            item="MaybeNumber",
            default=False,
        ),
        rejected=Result("(T): true where `gate` made a step a gap.", "T", item="Boolean", default=False),
    )


class TrackingRoute(SeriesRoute):
    example = {"y": [[4.2], [3.9], [None], [5.1], [5.6]], "system": _LEVEL, "horizon": 2}

    gate: Annotated[float, Field(ge=0, lt=1)] | None = None
    """A step whose tail probability is below this is treated as a gap."""

    def prepare(self) -> Job:
        (shapes, given), outputs, smooths = self.given(), self.outputs, SMOOTH in self.loops
        steps, (states, readings) = shapes["T"], given.plan
        ahead, kept = (
            self.horizon * ("forecast" in outputs),
            steps * smooths * ({*outputs} - {"log_likelihood", "next"} != set()),
        )
        by_step = {"mean": states, "variance": states, "covariance": states**2, "predicted": 2 * readings}
        by_step |= {"log_tail_probability": 1, "rejected": 1}
        per_step = sum(by_step.get(name, 0) for name in outputs)
        results = steps * per_step + 2 * ahead * readings + states**2 + states + 1
        work = (steps + ahead + 1 + 3 * kept) * self.pass_work(given) + PASS * results
        # One series may be a whole block, and its results are copied into those of the batch.
        scratch = given.plan.shared_numbers(kept) + given.plan.item_numbers(kept) + given.window_numbers(steps + ahead)
        scratch += results + (2 * states + 8) * steps * (per_step > 0)
        estimate = self.estimate(shapes, given, results, work, scratch)
        return Job(estimate, series.track, (given, smooths, self.horizon, self.gate, outputs), shapes)


class FilterRequest(TrackingRoute):
    path, summary = "series/filter", "The Kalman filter over a whole series"
    result, loops = _tracked("FilterResult", "the readings up to its own"), (FILTER,)


class SmoothRequest(TrackingRoute):
    path, summary = "series/smooth", "The states of a series, given all its readings"
    result, loops = _tracked("SmoothResult", "all the readings"), (FILTER, SMOOTH)


SYSTEM = Fields(
    "SystemOut",
    "The fields that were sent in `system`.",
    **{name: Result(field.description or "", _axes(name)) for name, field in System.model_fields.items()},
)


class SeriesFitRequest(FitRequest, SeriesRoute):
    path, summary = "series/fit", "The system under which a series is likeliest"
    example = {
        "y": [[4.2], [3.9], [None], [5.1], [5.6], [5.0], [6.3], [5.9], [7.2], [6.6]],
        "system": _LEVEL,
        "learn": {"transition_noise": "scale", "observation_variance": "scale"},
    }
    batch_axes, loops = 1, (FILTER, SCORE)

    learn: Learn
    """The fields of `system` to estimate. What was sent is the start, and may be wrong by many orders."""

    result = Fields(
        "SeriesFitResult",
        "Each series of a batch has its own estimate, and a finished trace repeats its last cost.",
        system=Result("Valid input for any series route, unchanged.", fields=SYSTEM),
        log_likelihood=LOG_LIKELIHOOD,
        **PROGRESS | {"cost": PROGRESS["cost"]._replace(description="Minus `log_likelihood`.")},
    )

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        if not _sent(self.learn):
            raise invalid(("invalid_request", "Name at least one field of `system` to estimate.", ("learn",)))
        for name in _sent(self.learn):
            if name not in _sent(self.system):
                reason = f"Only a field of `system` can be learned. Send a start for `{name}` there."
                raise invalid(("invalid_request", reason, ("learn", name)))
            if name in ("transition", "drift", "observation") and self.initial is None:
                reason = f"Send `initial` to learn `{name}`: with a diffuse start, the likelihood has no maximum in it."
                raise invalid(("invalid_request", reason, ("learn", name)))
        return self

    def prepare(self) -> Job:
        (shapes, given), learn, system = self.given(), _sent(self.learn), _sent(self.system)
        steps, (states, readings) = shapes["T"], given.plan
        sizes = {name: each.values[:1].size for name, each in system.items()}
        counts = {name: (1, system[name].values.shape[1], sizes[name]) for name in learn}
        parameters = sum(counts[name][("scale", "diagonal", "full").index(how)] for name, how in learn.items())
        passes = 2 + (states**2 if "drift" in learn else 0)
        work = self.sweeps * SWEEP_EVALUATIONS * (passes * steps * self.pass_work(given) + PASS * parameters**2)
        held = 8 * parameters**2 + 40 * parameters + 2 * steps * readings
        scratch = shapes.items * held + 2 * shapes.numbers + given.plan.shared_numbers(steps)
        scratch += (
            given.plan.item_numbers(steps) + given.window_numbers(steps) + 8 * steps * states**2 * bool(self.times)
        )
        estimate = self.estimate(shapes, given, sum(sizes.values()) + self.max_iterations + 4, work, scratch)

        def formula(runner: Runner, *arguments: Any) -> Results:
            # Before `max_seconds` starts to run.
            for loop in self.loops if self.max_seconds else ():
                loop.load()
            return self.scheduled(series.fit)(runner, *arguments)

        return Job(estimate, formula, (given, learn), shapes)
