"""Fitting a graph: sweeps that update each belief in turn, and moves that are kept only if the cost falls."""

import math
from collections.abc import Callable, Iterator
from itertools import takewhile

import numpy as np

from gaussnode.engines.protocol import Array
from gaussnode.errors import quoted, refusal
from gaussnode.models.graph import moves
from gaussnode.models.graph.acceleration import Accelerator
from gaussnode.models.graph.beliefs import Beliefs, Problem
from gaussnode.models.graph.blocks import Block
from gaussnode.models.graph.costs import node_costs
from gaussnode.models.graph.families import CONJUGATES, IMPOSSIBLE
from gaussnode.models.graph.model import Variable
from gaussnode.models.graph.rotation import rotate
from gaussnode.models.graph.start import Start, Stored, randomised
from gaussnode.models.graph.symmetries import symmetries_of
from gaussnode.models.graph.updates import update
from gaussnode.models.loop import Fit, Outcome, Schedule, converge

# A simpler state gets up to so many sweeps to win, while its last gain times PATIENCE would close the gap.
TRIAL_SWEEPS, PATIENCE = 12, 8
# A start stays in the race while so many sweeps at its pace would gain its gap, and SAME_OPTIMUM nats.
RACE_PATIENCE, SAME_OPTIMUM = 5, 10.0
# Simpler states are not tried again until the cost has fallen by this, in nats.
SAME_STATE = 0.5
# Starts are on one path if their costs at the same age differ by less than these nats and this share of a gain.
SAME_PATH, SAME_PATH_SHARE = 0.25, 0.005
# So many more sweeps must stall too, since an accelerated one often gains much after one that gained little.
CONFIRMING_SWEEPS = 3
# After a gain of this share of the tolerance, none is needed, and a leader only waits for the other starts.
AT_REST = 1e-3
# The share of a cost that may be rounding.
ROUNDING = 1e-14
# A plain sweep that raises the cost by this share of it has lost too many digits to show convergence.
LOST = 1e-6
# A cost past this has overflowed, or has met a probability of 0.
FAILED = -0.1 * IMPOSSIBLE


class Sweeper:
    """Selectors first, then Gaussians from the data up, then what they rest on: log-precisions and the conjugates."""

    def __init__(self, problem: Problem) -> None:
        graph, self.problem = problem.graph, problem
        free = [each for each in reversed(graph.variables) if each.free]
        blocks = list(dict.fromkeys(problem.block_of[each] for each in free if each.family == "gaussian"))
        blocks.sort(key=lambda block: not any(map(graph.is_local, block.free)))
        self.selectors = [each for each in free if each.family == "categorical"]
        self.means = [each for each in blocks if each.is_conjugate]
        self.scales: list[Block | Variable] = [each for each in blocks if not each.is_conjugate]
        self.scales += [each for each in free if each.family in CONJUGATES]
        self.order: list[Block | Variable] = [*self.selectors, *self.means, *self.scales]
        self.unlabelled = randomised(graph, Stored({each: [] for each in graph.variables if each.fixed}))
        self.symmetries = list(symmetries_of(graph, problem.block_of))
        # A belief that is updated first, and exactly, does not depend on where it was.
        forgets = not self.selectors and bool(self.means) and self.means[0].is_exact
        moved = self.order[len(self.selectors) + forgets :]
        self.extrapolated = [one for each in moved for one in (each.free if isinstance(each, Block) else [each])]

    def swept(self, before: Beliefs, rotates: bool, selects: bool = True) -> Beliefs:
        beliefs = before.copy()
        for selector in self.selectors if selects else ():
            update(beliefs, selector)
        for block in self.means:
            update(beliefs, block)
        turned = [own for members in self.symmetries if rotates and rotate(beliefs, members) for own in members]
        for each in self.scales + [self.problem.block_of[own.variable] for own in turned if own.plate]:
            update(beliefs, each)
        return beliefs


def _cost(beliefs: Beliefs) -> float:
    total = sum(node_costs(beliefs).values())
    return total if math.isfinite(total) else math.inf


class Descent:
    """Beliefs that have just been swept, and their cost."""

    def __init__(self, sweeper: Sweeper, beliefs: Beliefs) -> None:
        self.sweeper, self.accelerator = sweeper, Accelerator(sweeper.extrapolated)
        self.beliefs, self.cost = beliefs, _cost(beliefs)
        self.gains = [math.inf if self.cost < math.inf else 0.0]
        self.path = [self.cost]
        """The cost after each sweep."""
        self.is_stuck = False

    @property
    def pace(self) -> float:
        return max(self.gains[-2:])

    def advance(self) -> float:
        """A sweep from a guess, or else from here, or else with no rotation. It gives the gain."""
        guess, before = self.accelerator.guess(self.beliefs), self.cost
        if guess and not self.tries(guess, True):
            self.accelerator.reject()
            guess = None
        if not (guess or (self.sweeper.symmetries and self.tries(self.beliefs, True))):
            self.tries(self.beliefs, False)
        self.gains = [self.gains[-1], before - self.cost]
        self.path.append(self.cost)
        return self.gains[-1]

    def tries(self, origin: Beliefs, rotates: bool) -> bool:
        beliefs, is_plain = self.sweeper.swept(origin, rotates), origin is self.beliefs
        if is_kept := (cost := _cost(beliefs)) <= self.cost + ROUNDING * abs(self.cost):
            self.accelerator.record(origin, beliefs)
            self.beliefs, self.cost = beliefs, min(cost, self.cost)
        self.is_stuck = is_plain and not cost < self.cost + LOST * (1 + abs(self.cost))
        return is_kept


class GraphFit(Fit):
    """The first start sets the mark. The others join at its first leap, and each drops out once it cannot catch up.

    Products alone tend to one optimum from any start. So they first get a quarter of the other starts, and the rest
    only if one of those ends elsewhere.
    """

    leap_period = 6

    def __init__(self, sweeper: Sweeper, starts: list[Start], least_gain: float) -> None:
        self.sweeper, self.starts, self.least_gain = sweeper, starts, least_gain
        self.spare = 0 if sweeper.selectors else 3 * (len(starts) - 1) // 4
        """How many of `starts` are held back."""
        self.racing: list[Descent] = []
        """The leader first."""
        self.paths: list[list[float]] = []
        """Of each start that has entered."""
        self.pruned_at = math.inf
        """The cost at which no simpler state last won."""
        self.centres = True
        """Until that once gains nothing."""

    def sweep(self, active: Array) -> Array:
        keep_going = self.sweeper.problem.runner.watch.keep_going
        for index, each in enumerate(self.racing):
            is_waiting = len(self.racing) > 1 and each.gains[-1] < AT_REST * self.least_gain
            if keep_going() if index else not is_waiting:
                each.advance()
        while self.starts and (not self.racing or (self.racing[0].cost > FAILED and keep_going())):
            self._enter()
        leader, *others = sorted(self.racing, key=lambda each: each.cost)
        _require_finite(leader)
        self.racing = [leader]
        for each in filter(self._is_new, others):
            if (gap := each.cost - leader.cost) > SAME_STATE and max(gap, SAME_OPTIMUM) < RACE_PATIENCE * each.pace:
                self.racing.append(each)
            elif gap > SAME_OPTIMUM:
                self.spare = 0
        return np.array([leader.cost])

    def _enter(self) -> None:
        first = self.starts.pop(0).beliefs_for(self.sweeper.order)
        descent = Descent(self.sweeper, self.sweeper.swept(first, rotates=False))
        if self._is_new(descent):
            self.paths.append(descent.path)
            self.racing = sorted([*self.racing, descent], key=lambda each: each.cost)

    def _is_new(self, descent: Descent) -> bool:
        """Whether it is not where an earlier start was after as many sweeps."""
        age, earlier = len(descent.path) - 1, takewhile(lambda path: path is not descent.path, self.paths)
        near = SAME_PATH + SAME_PATH_SHARE * (descent.gains[-1] if age else 0.0)
        return not any(abs(path[age] - descent.cost) < near for path in earlier if age < len(path))

    def leap(self, active: Array, keep_going: Callable[[], bool]) -> Array:
        self._centre()
        self._simplify(keep_going)
        while keep_going():
            if len(self.starts) > self.spare:
                self._enter()
            elif len(self.racing) > 1 and self.racing[0].gains[-1] < self.least_gain:
                self.sweep(active)
            else:
                break
        self._simplify(keep_going)
        leader = self.racing[0]
        for _ in range(CONFIRMING_SWEEPS if leader.gains[-1] < self.least_gain else 0):
            if not (keep_going() and leader.advance() > AT_REST * self.least_gain):
                break
        return np.array([leader.cost])

    def _centre(self) -> None:
        leader, before = self.racing[0], self.racing[0].cost
        for members in self.sweeper.symmetries if self.centres else ():
            for origin in moves.centred(leader.beliefs, members):
                leader.tries(origin, True)
        self.centres = before - leader.cost > self.least_gain

    def _simplify(self, keep_going: Callable[[], bool]) -> None:
        # A start that has only just entered has no pace to judge a simpler state by.
        if self.racing[0].cost < self.pruned_at - SAME_STATE and self.racing[0].gains[-1] < math.inf:
            while simpler := self._simpler(self.racing[0], keep_going):
                self.racing[0] = simpler
            self.pruned_at = self.racing[0].cost

    def _simpler(self, descent: Descent, keep_going: Callable[[], bool]) -> Descent | None:
        # It must also beat what going on would gain, or it wins only because this state has not settled.
        target = descent.cost - max(self.least_gain, PATIENCE * min(descent.gains[-2:]))
        # Being simpler can save only what the lasting nodes cost, so a state that is further behind is hopeless.
        costs = node_costs(descent.beliefs)
        hopeless = descent.cost + SAME_OPTIMUM + sum(costs[each] for each in self.sweeper.problem.graph.lasting)
        for beliefs in self._candidates(descent.beliefs):
            if not keep_going():
                break
            adjusted = self.sweeper.swept(beliefs, rotates=False, selects=False)
            trial = Descent(self.sweeper, self.sweeper.swept(adjusted, rotates=True))
            for _ in range(TRIAL_SWEEPS if trial.cost < hopeless else 0):
                if trial.cost < target or not keep_going() or PATIENCE * trial.advance() < trial.cost - target:
                    break
            if trial.cost < target:
                # One that won at once has no pace of its own yet.
                trial.gains = descent.gains if trial.gains[-1] == math.inf else trial.gains
                return trial
        return None

    def _candidates(self, beliefs: Beliefs) -> Iterator[Beliefs]:
        for factor in moves.choosing_with_nulls(beliefs.problem.graph):
            yield moves.rechosen(beliefs, factor)
        for selector in self.sweeper.selectors:
            # Labels, or components that are fixed, give each value a meaning of its own.
            if selector.data is None and selector in self.sweeper.unlabelled:
                yield from moves.merged(beliefs, selector)
        for members in self.sweeper.symmetries:
            yield from moves.thinned(beliefs, members)


def _require_finite(descent: Descent) -> None:
    if descent.cost < FAILED:
        return
    costs = node_costs(descent.beliefs)
    variable = next(each for each in reversed(costs) if not abs(costs[each]) < FAILED / len(costs))
    name, pointer = quoted(variable.name), f"/nodes/{variable.name}"
    if variable.family == "categorical" and math.isfinite(costs[variable]):
        raise refusal("out_of_range", f"{name} has a value whose probability is 0. Give it one above 0.", pointer)
    if descent.cost == math.inf:
        remedy = "Rescale the data, drop an input that the others determine, or use priors nearer to the data's scale."
        reason = f"A belief about {name} or its parents overflows, or is singular to rounding. {remedy}"
        raise refusal("ill_conditioned", reason, pointer)


def fit(problem: Problem, stored: Stored, restarts: int, seed: int, schedule: Schedule) -> tuple[Beliefs, Outcome]:
    graph, sweeper = problem.graph, Sweeper(problem)
    rows = graph.rows.size if graph.rows else 1
    starts = (Start(problem, stored, attempt, np.random.default_rng([seed, attempt])) for attempt in range(restarts))
    race = GraphFit(sweeper, list(starts), schedule.tolerance * rows)
    outcome = converge([race], np.array([float(rows)]), schedule, problem.runner.watch)
    best = race.racing[0]
    return best.beliefs, outcome._replace(converged=outcome.converged & (not best.is_stuck))
