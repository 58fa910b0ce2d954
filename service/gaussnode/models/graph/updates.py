"""Each belief's update, from the messages of the factors that it is in. None raises the cost."""

from operator import add, sub

from gaussnode.engines.protocol import Array
from gaussnode.models.graph import costs, sums
from gaussnode.models.graph.beliefs import Beliefs
from gaussnode.models.graph.blocks import Block
from gaussnode.models.graph.chains import GaussianChain, categorical_chain
from gaussnode.models.graph.families import CONJUGATES, IMPOSSIBLE, from_log_odds
from gaussnode.models.graph.gaussians import Elimination, HalfPrecision, Solver, Spread, Vectors
from gaussnode.models.graph.model import CategoricalFactor, Factor, Graph, Variable
from gaussnode.models.graph.named import Named

# A damped step tries these lengths until the cost falls.
STEP_LENGTHS = [0.25**power for power in range(16)]
# A step that would gain less than this, in nats, is lost in rounding.
NO_GAIN = 1e-10
MOST_CONJUGATE_STEPS = 50


def update(beliefs: Beliefs, what: Block | Variable) -> None:
    beliefs.problem.runner.watch.checkpoint()
    if isinstance(what, Block):
        (_update_gaussians if what.is_conjugate else _update_log_precisions)(beliefs, what)
    elif what.family == "categorical":
        _update_categorical(beliefs, what)
    else:
        _update_conjugate(beliefs, what)


def _update_conjugate(beliefs: Beliefs, variable: Variable) -> None:
    message = beliefs.planned(_message_to_conjugate, variable)
    beliefs.conjugates[variable] = CONJUGATES[variable.family].updated(beliefs.algebra, variable, *message)


def _message_to_conjugate(beliefs: Beliefs, variable: Variable) -> tuple[Array, ...]:
    problem, algebra, counts, spreads = beliefs.problem, beliefs.algebra, [], []
    for factor in problem.graph.factors_with[variable]:
        if isinstance(factor, CategoricalFactor):
            counts.append(costs.message_to_dirichlet(beliefs, factor))
        elif factor.precision:
            (count, spread), binding = costs.message_to_precision(beliefs, factor), factor.precision.binding
            counts.append(problem.scatter(count, binding[: len(variable.plates)]))
            spreads.append(problem.scatter(spread, binding))
    return CONJUGATES[variable.family].message(algebra, variable, algebra.total(counts), algebra.total(spreads))


def log_odds(beliefs: Beliefs, variable: Variable, but: Factor | None = None) -> Named:
    """Of each value of a categorical, from its labels and all its factors except a chain's own steps."""
    problem, algebra = beliefs.problem, beliefs.algebra
    factors = [
        each for each in problem.graph.factors_with[variable] if each not in (but, _steps(problem.graph, variable))
    ]
    logs = algebra.total([costs.message_to_categorical(beliefs, each, variable) for each in factors])
    if variable not in problem.unknown:
        return logs
    allowed = algebra.total(
        [algebra.equal(problem.data(variable), algebra.positions(variable.axes[-1])), problem.unknown[variable]]
    )
    return algebra.apply(lambda own, may: algebra.xp.where(may > 0, own, 2 * IMPOSSIBLE), logs, allowed)


def _steps(graph: Graph, variable: Variable) -> CategoricalFactor | None:
    own = (each for each in graph.factors if each.variable is variable and isinstance(each, CategoricalFactor))
    return next((each for each in own if each.is_transition), None)


def _update_categorical(beliefs: Beliefs, variable: Variable) -> None:
    algebra, logs = beliefs.algebra, beliefs.planned(log_odds, variable)
    if steps := _steps(beliefs.problem.graph, variable):
        transitions = beliefs.read_log(steps.probabilities)
        beliefs.categoricals[variable] = categorical_chain(algebra, variable, logs, transitions, *steps.choice)
    else:
        beliefs.categoricals[variable] = from_log_odds(algebra, variable, logs)


def _solver(beliefs: Beliefs, block: Block, half: HalfPrecision) -> Solver:
    problem = beliefs.problem
    if block.variables[0].chain:
        return GaussianChain(beliefs.algebra, block.levels[0], half, problem.unknown)
    return Elimination(beliefs.algebra, block, half, problem.unknown, problem.fixed)


def _move(beliefs: Beliefs, steps: Vectors, length: float = 1.0) -> None:
    for variable, step in steps.items():
        moved = add if length == 1 else lambda mean, change: mean + length * change
        beliefs.means[variable] = beliefs.algebra.apply(moved, beliefs.means[variable], step)


def _inner(beliefs: Beliefs, first: Vectors, second: Vectors) -> float:
    return sum(float(beliefs.algebra.contract([first[each], second[each]], (), each.axes).values) for each in first)


def _gradients(beliefs: Beliefs, block: Block) -> Vectors:
    return sums.gradients(beliefs, block, costs.pulls_on(beliefs, block, block.factors))


def _messages(beliefs: Beliefs, block: Block) -> tuple[Vectors, HalfPrecision]:
    pulls = costs.pulls_on(beliefs, block, block.factors)
    return sums.gradients(beliefs, block, pulls), sums.half_precision(beliefs, block, pulls)


def _update_gaussians(beliefs: Beliefs, block: Block) -> None:
    if block.is_exact:
        means, beliefs.spreads[block] = beliefs.planned(_newton_step, block)
        beliefs.means |= means
        return
    gradients, half = beliefs.planned(_messages, block)
    solver = _solver(beliefs, block, half)
    beliefs.spreads[block] = solver.spread
    _conjugate_gradients(beliefs, block, solver, gradients)


def _newton_step(beliefs: Beliefs, block: Block) -> tuple[Vectors, Spread]:
    """The cost is quadratic in the means, so one step is exact. As a step, it keeps its digits far from 0."""
    algebra, (gradients, half) = beliefs.algebra, _messages(beliefs, block)
    solver = _solver(beliefs, block, half)
    # Those that the cost will read.
    covariances = {pair: solver.spread.covariance(algebra, pair, block.along[pair[:2]]) for pair in half}
    means = {each: algebra.apply(add, beliefs.mean(each), step) for each, step in solver.step(gradients).items()}
    return means, Spread(solver.spread.sources, solver.spread.entropy, None, covariances)


def _conjugate_gradients(beliefs: Beliefs, block: Block, solver: Solver, gradients: Vectors) -> None:
    """Where independent entries are added up, their steps would overshoot if all were taken at once."""
    algebra, (variable,) = beliefs.algebra, block.variables
    direction, last_gain = algebra.number(0), 1.0

    def plus(first: Named, times: float, second: Named) -> Named:
        return algebra.apply(lambda a, b: a + times * b, first, second)

    for _ in range(MOST_CONJUGATE_STEPS):
        beliefs.problem.runner.watch.checkpoint()
        step = solver.step(gradients)
        if not (gain := -_inner(beliefs, gradients, step)) > NO_GAIN:
            return
        direction, last_gain, probe = plus(step[variable], gain / last_gain, direction), gain, beliefs.copy()
        _move(probe, {variable: direction})
        there = probe.planned(_gradients, block)
        change = algebra.apply(sub, there[variable], gradients[variable])
        if not (curvature := _inner(beliefs, {variable: direction}, {variable: change})) > 0:
            return
        _move(beliefs, {variable: direction}, gain / curvature)
        gradients = {variable: plus(gradients[variable], gain / curvature, change)}


def _update_log_precisions(beliefs: Beliefs, block: Block) -> None:
    """A natural-gradient step: the natural parameters go part of the way to those of a Newton step."""
    algebra = beliefs.algebra

    def cost(state: Beliefs) -> float:
        return sum(map(float, state.planned(costs.costs_of, block))) - float(state.spreads[block].entropy)

    if (before := beliefs.spreads[block].half_precision) is None:
        before = sums.half_precision(beliefs, block, costs.pulls_on(beliefs, block, block.factors, wary=True))
        beliefs.spreads[block] = _solver(beliefs, block, before).spread
    (gradients, half), now = beliefs.planned(_messages, block), cost(beliefs)
    for length in STEP_LENGTHS:
        part = {
            pair: algebra.apply(lambda a, b, at=length: a + at * (b - a), before[pair], half[pair]) for pair in half
        }
        trial, solver = beliefs.copy(), _solver(beliefs, block, half if length == 1 else part)
        trial.spreads[block] = solver.spread
        _move(trial, solver.step(gradients), length)
        if (after := cost(trial)) <= now:
            vars(beliefs).update(vars(trial))
        if after <= now + NO_GAIN:
            return
