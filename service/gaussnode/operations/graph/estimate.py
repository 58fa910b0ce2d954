"""What a graph's fit will cost, from its plates alone."""

from gaussnode.models.graph.acceleration import MEMORY
from gaussnode.models.graph.named import size_of
from gaussnode.models.graph.size import size_of_sweep
from gaussnode.operations.estimate import Estimate
from gaussnode.operations.jobs.graph import Plan

# What Python spends on one contraction, as operations and as launches.
CONTRACTION_WORK, CONTRACTION_LAUNCHES = 2_000_000, 8
# Beside each start's beliefs: a guess, a trial of a simpler state, and the sweep in progress.
SPARE_STATES = 3


def estimate_of(plan: Plan, inputs: int, sweeps: int, trace: int, remedy: str) -> Estimate:
    size, sweeps = size_of_sweep(plan.graph, plan.blocks), plan.starts * sweeps
    means = sum(size_of(each.axes) for each in plan.graph.variables if each.free and each.family != "categorical")
    scratch = 2 * inputs + 4 * size.widest + (plan.starts + SPARE_STATES) * (size.held + 2 * (MEMORY + 1) * means)
    work = sweeps * (size.work + CONTRACTION_WORK * size.contractions)
    launches = sweeps * CONTRACTION_LAUNCHES * size.contractions
    return Estimate(size.dimension, inputs, trace + _results(plan), work, scratch, launches, remedy=remedy)


def _results(plan: Plan) -> int:
    numbers = 0
    for variable in (each for each in plan.graph.variables if each.is_uncertain and "nodes" in plan.outputs):
        matrix = variable.over.size if variable.over and variable.family == "gaussian" else 1
        moments = 1 + (variable.family == "gaussian")
        numbers += size_of(variable.axes) * (moments + (variable in plan.posteriors) * (1 + matrix))
    if "state" in plan.outputs:
        numbers += 2 * sum(size_of(each.axes) for each in plan.graph.lasting)
        numbers += sum(size_of(each.axes) * draws.size for _, draws, kept in plan.state_sources() for each in kept)
    return numbers
