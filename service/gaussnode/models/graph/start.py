"""The first beliefs of a fit. Users give no start, and a symmetric one would "converge" far short of the best."""

from dataclasses import dataclass, field

import numpy as np

from gaussnode.engines.protocol import Array
from gaussnode.models.graph import costs, moves, sums
from gaussnode.models.graph.beliefs import Beliefs, Problem
from gaussnode.models.graph.beneath import first_states
from gaussnode.models.graph.blocks import Block, Source
from gaussnode.models.graph.families import CONJUGATES, Categorical
from gaussnode.models.graph.gaussians import Spread
from gaussnode.models.graph.labels import first_probabilities
from gaussnode.models.graph.model import GaussianFactor, Graph, Variable
from gaussnode.models.graph.named import Named, among, shape_of, size_of
from gaussnode.models.graph.products import Pair
from gaussnode.models.graph.updates import update

# A product starts by so many rounds of alternating least squares, which tends to the SVD of the data beneath it.
PRODUCT_ROUNDS = 4
# Meanwhile its noise is taken to be this share of that data's variance, or weak factors would be lost at once.
PRODUCT_NOISE = 0.1
# Damped steps that bring a log-precision to a scale of any size, and rounds that fit new rows to a sent state.
SCALING_STEPS, SETTLING_ROUNDS = 60, 5


@dataclass
class Stored:
    """Beliefs that were sent, on the host: each variable's mean, probabilities or parameters."""

    parameters: dict[Variable, list[Array]] = field(default_factory=dict)
    sources: list[Source] = field(default_factory=list)


def randomised(graph: Graph, stored: Stored) -> list[Variable]:
    """The variables that start at random: in a product all but the smallest, and selectors among unknown things."""
    found: list[Variable] = []

    def is_open(variable: Variable) -> bool:
        return variable.latent and variable not in stored.parameters

    for term in (term for factor in graph.gaussian_factors() for term in factor.residual.terms):
        unknown = [each.variable for each in term.readings if is_open(each.variable) and each.variable.data is None]
        found += sorted(unknown, key=lambda each: (graph.is_local(each), size_of(each.axes)))[1:]
    for factor in (each for each in graph.factors if each.selector):
        assert factor.selector is not None
        if isinstance(factor, GaussianFactor):
            terms = (term for each in factor.sums for term in each.terms)
            readings = [factor.precision, *(each for term in terms for each in term.readings)]
        else:
            readings = [factor.probabilities]
        if any(each and among(factor.choice, each.axes) and is_open(each.variable) for each in readings):
            found += [factor.selector.variable] * is_open(factor.selector.variable)
    return list(dict.fromkeys(found))


class Start:
    def __init__(self, problem: Problem, stored: Stored, attempt: int, random: np.random.Generator) -> None:
        self.problem, self.graph, self.algebra, self.stored = problem, problem.graph, problem.algebra, stored
        self.attempt, self.random, self.beliefs = attempt, random, Beliefs(problem)
        self.randomised = randomised(self.graph, stored)

    def beliefs_for(self, order: list[Block | Variable]) -> Beliefs:
        """`order` is that of a sweep."""
        beliefs, children_first = self.beliefs, list(self.graph.gaussian_factors())[::-1]
        sources = [self.problem.uploaded_source(each) for each in self.stored.sources]
        beliefs.spreads = {block: Spread(sources, np.nan, None, {}) for block in self.problem.blocks}
        for variable in (each for each in self.graph.variables if each.latent):
            self._place(variable)
        for factor in children_first:
            self._scale_precision(factor)
        beliefs.assumed, alternated = {}, list[Variable]()
        for factor in children_first:
            # A chain's start would be lost if it were updated before its transition.
            chains = [each for each in factor.residual.latents if each.chain and each in self.randomised]
            related = [factor, *(each for each in children_first if each.variable in chains)]
            blocks = self._open_blocks(
                sorted((one for each in related for one in each.residual.latents), key=self._turn)
            )
            is_product = self._has_random_product(factor) and factor.variable not in alternated
            alternated += chains * is_product
            for block in blocks * (PRODUCT_ROUNDS if is_product else 1):
                self._update_with_whole_priors(block)
        rest = [each for each in order if self._is_open(each) and each not in self.randomised]
        for each in rest * SETTLING_ROUNDS if self.stored.parameters else filter(_is_conjugate_variable, rest):
            update(beliefs, each)
        for factor in moves.choosing_with_nulls(self.graph):
            beliefs = moves.rechosen(beliefs, factor)
        return beliefs

    def _update_with_whole_priors(self, block: Block) -> None:
        """An entry whose selector has no value yet would have no prior. For this update it has all values alike."""
        beliefs, algebra, started = self.beliefs, self.algebra, dict(self.beliefs.categoricals)
        for factor in (each for each in block.factors if each.variable in block.variables):
            if factor.selector:
                own = factor.selector.variable
                shares, size = started[own].mean, own.axes[-1].size
                totals = algebra.contract([shares], own.plates)
                beliefs.categoricals[own] = Categorical(
                    algebra.apply(lambda a, b, k=size: a + (1 - b) / k, shares, totals)
                )
        update(beliefs, block)
        beliefs.categoricals = started

    def _is_open(self, what: Block | Variable) -> bool:
        variables = what.free if isinstance(what, Block) else [what]
        return any(each.free and each not in self.stored.parameters for each in variables)

    def _open_blocks(self, variables: list[Variable]) -> list[Block]:
        return list(filter(self._is_open, dict.fromkeys(self.problem.block_of[each] for each in variables)))

    def _turn(self, variable: Variable) -> tuple[bool, bool]:
        """What is only added takes up the data's offset first. Then comes what multiplies a random start."""
        terms = (term for factor in self.graph.gaussian_factors() for term in factor.residual.terms)
        partners = (each.variable for term in terms if variable in dict(term.readings) for each in term.readings)
        return variable in self.randomised, any(each in self.randomised for each in partners)

    def _has_random_product(self, factor: GaussianFactor) -> bool:
        terms = (term for term in factor.residual.terms if sum(each.variable.latent for each in term.readings) > 1)
        return any(each.variable in self.randomised for term in terms for each in term.readings)

    def _place(self, variable: Variable) -> None:
        beliefs, algebra, sent = self.beliefs, self.algebra, self.stored.parameters.get(variable)
        if variable.family in CONJUGATES:
            family, nothing = CONJUGATES[variable.family], algebra.number(0)
            prior = family.updated(algebra, variable, *family.message(algebra, variable, nothing, nothing))
            beliefs.conjugates[variable] = family(algebra, variable, *algebra.engine.upload(sent)) if sent else prior
        elif variable.family == "categorical":
            if variable in self.randomised:
                shares = first_probabilities(self.problem, variable, self.attempt, self.random)
            else:
                shares = self._uploaded(variable, sent[0] if sent else 1 / variable.axes[-1].size)
            beliefs.categoricals[variable] = Categorical(shares)
        else:
            beliefs.means[variable] = self._uploaded(variable, sent[0]) if sent else self._first_mean(variable)

    def _uploaded(self, variable: Variable, values: Array | float) -> Named:
        whole = np.broadcast_to(values, shape_of(variable.axes))
        return self.problem.uploaded(whole, variable.axes)._replace(constant=False)

    def _first_mean(self, variable: Variable) -> Named:
        if variable.data is not None:
            filled = np.where(np.isnan(variable.data), self.problem.moments(variable)[0], variable.data)
            return self._uploaded(variable, filled)
        factor = next(each for each in self.graph.gaussian_factors() if each.variable is variable)
        mean = self.beliefs.means[variable] = self._uploaded(variable, 0.0)
        if not (factor.selector or variable.chain):
            mean = self.algebra.apply(lambda a, b: a - b, mean, sums.mean(self.beliefs, factor.residual))
        if variable in self.randomised:
            states = (
                first_states(self.problem, variable, self.random) if variable.chain and self.attempt % 2 == 0 else None
            )
            draws = self.random.normal(size=shape_of(variable.axes)) if states is None else states
            draws /= np.sqrt(factor.constant)
            mean = self.algebra.apply(lambda a, b: a + b, mean, self._uploaded(variable, draws))
        return mean

    def _scale_precision(self, factor: GaussianFactor) -> None:
        """Update a learned precision as if the factor's errors were as large as its variable could be."""
        learned: list[Block | Variable] = [factor.precision.variable] if factor.precision else []
        learned += self._open_blocks(factor.log_precision.latents) if factor.log_precision else []
        if (selector := factor.selector) and not factor.variable.has_nulls and factor.variable.latent:
            # Among known precisions, the average would be the sharpest one's, and would hold the variable at its mean.
            picks_precision = any(among(factor.choice, each.axes) for each in factor.known)
            learned += [selector.variable] * (picks_precision and selector.variable not in self.randomised)
        if not (learned := list(filter(self._is_open, learned))) or (squares := self._squared_scale(factor)) is None:
            return
        share = PRODUCT_NOISE if self._has_random_product(factor) else 1.0
        self.beliefs.assumed[factor] = Named(share * squares.values, squares.axes)
        before = np.inf
        for _ in range(SCALING_STEPS):
            for each in learned:
                update(self.beliefs, each)
            if not factor.log_precision:
                break
            cost = float(costs.cost_of(self.beliefs, factor).values)
            if abs(cost - before) < 0.05 * size_of(factor.variable.axes):
                break
            before = cost

    def _squared_scale(self, factor: GaussianFactor) -> Named | None:
        """Of its data. For a latent variable, a prior of this variance is worth about one observation of it."""
        variable, algebra, xp = factor.variable, self.algebra, self.algebra.xp
        if variable in self.randomised:
            return algebra.number(1)
        if variable.data is not None:
            squares = self._uploaded(variable, self.problem.moments(variable)[1])
        else:
            block = self.problem.block_of[variable]
            readers = (each for each in self.graph.gaussian_factors() if variable in each.latents)
            children = [each for each in readers if each.variable is not variable]
            half = sums.half_precision(self.beliefs, block, costs.pulls_on(self.beliefs, block, children, wary=True))
            if (own := half.get(Pair(variable, variable))) is None:
                return None
            seen = (
                algebra.contract([*map(self.beliefs.read, each.masks)], (), each.variable.axes) for each in children
            )
            each_has = sum(float(each.values) for each in seen) / size_of(variable.axes)
            squares = algebra.apply(
                lambda a: xp.where(a > 0, 0.5 * each_has / a, 0.0), self.problem.diagonal(own, variable)
            )
        if not (count := int(xp.count_nonzero(squares.values))):
            return None
        return Named(xp.where(squares.values > 0, squares.values, xp.sum(squares.values) / count), squares.axes)


def _is_conjugate_variable(what: Block | Variable) -> bool:
    return isinstance(what, Variable) and what.family in CONJUGATES
