"""Sampling boxes on ever larger lattices, until each one's error is within the tolerance or the time is up.

Each of several random shifts of a lattice gives an unbiased estimate, and their spread gives the error. Every item
meets the same shifts, and its own error alone chooses its lattices, so its neighbours do not change its answer.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial, reduce
from itertools import islice

import numpy as np
from scipy.optimize import linprog

from gaussnode.batching.blocks import Runner
from gaussnode.batching.items import arrays_in, map_leaves
from gaussnode.batching.threads import in_order
from gaussnode.batching.watch import Watch
from gaussnode.engines.protocol import Array, Device
from gaussnode.errors import Refusal
from gaussnode.models.box import lattice
from gaussnode.models.box.exact import rounding_error
from gaussnode.models.box.interval import DRAW_ERROR, UNBOUNDED, Intervals, log_sum_exp
from gaussnode.models.box.lookahead import Warp, looking_ahead
from gaussnode.models.box.plan import DEPENDENT, Plan
from gaussnode.models.box.sampling import Points, log_weight_sums

SHIFTS = 12
# Student's t would give 3.1 for 99%. The rest allows for skewed estimates, and for stopping on a lucky one.
STANDARD_ERRORS = 4.0
# What fewer draws than this would show is not yet in the spread of the estimates.
FEW_DRAWS = 30
# n random draws all miss a share of this over n only once in a hundred.
MISSED_DRAWS = math.log(100)
# A round is one lattice with new shifts. The largest is repeated, for about 10⁹ draws in all.
ROUND_SIZES = lattice.SIZES + lattice.SIZES[-1:] * 240
# After this round, a box with more than this error, and far to go, also tries looking ahead. That must halve the error.
TRIAL_ROUND, HARD_ERROR = 4, 3e-3
# A round that the deadline cuts short is lost, so none is more than this many doublings beyond the last.
LONGEST_SKIP = 3
# The draws that go through a variable together: enough to repay Python, and few enough to stay in the cache.
LEAST_DRAWS = 2**14


class Tally:
    """The estimates so far, for some items whose plans give each variable the same rows."""

    def __init__(self, items: Array, plan: Plan, warp: Warp | None = None) -> None:
        self.items, self.plan, self.warp, variable = items, plan, warp, plan.variable[0].tolist()
        self.rank = variable[-1] + 1
        self.first_rows = [*map(variable.index, range(self.rank)), len(variable)]
        is_plain = self.rank == len(variable) and plan.is_one_sided()[0]
        self.sides = np.where(plan.intervals.lower + plan.intervals.upper > 0, 1.0, -1.0) if is_plain else None
        self.log_sums, self.weight, self.draws = np.full((len(items), SHIFTS), -np.inf), *np.zeros((2, len(items)))
        self.log_probability, self.relative_error = np.zeros((2, len(items)))
        # For an item that is finished, this stays in the past.
        self.next_round = np.zeros(len(items), int)

    def add(self, members: Array, log_sums: Array, round_: int, tolerance: float) -> None:
        """Count a round's sums (B, S) for these of the items, and choose their next rounds."""
        size, plan = ROUND_SIZES[round_], self.plan
        # Estimates are weighted by their usual precision, which grows faster than their size.
        self.log_sums[members] = logs = np.logaddexp(self.log_sums[members], log_sums + 0.5 * math.log(size))
        self.weight[members] += size**1.5
        self.draws[members] += size * SHIFTS
        total, draws = log_sum_exp(np, logs), self.draws[members]
        self.log_probability[members] = estimate = total - np.log(SHIFTS * self.weight[members])
        deviations = SHIFTS * np.exp(logs - total[:, None]) - 1
        spread = np.sqrt(np.vecdot(deviations, deviations) / (SHIFTS * (SHIFTS - 1)))
        unseen = (plan.effect[members] * (plan.visibility[members] * draws[:, None] < FEW_DRAWS)).sum(axis=1)
        error = np.hypot(STANDARD_ERRORS * spread, np.minimum(unseen, MISSED_DRAWS / draws) * (self.rank > 1))
        # As a share of the truth, not of the estimate. No unbiased estimate is 100 times too large over once in 100.
        error = 1 / np.maximum(1 - error, 0.01) - 1
        rounding = rounding_error(np, estimate - np.vecdot(plan.pull[members], plan.pull[members]))
        rounding += DRAW_ERROR * (self.rank > 1)
        is_found = total > -np.inf
        # An estimate of 0 is wrong by the whole of the probability.
        self.relative_error[members] = np.where(is_found, error + rounding, 1.0)
        excess = np.where(is_found, error / np.maximum(tolerance - rounding, rounding), 16.0)
        # The error falls about as 1/size, and sizes double. So an item skips the rounds that could not suffice.
        furthest = max(min(round_ + LONGEST_SKIP, len(lattice.SIZES) - 1), round_ + 1)
        latest = TRIAL_ROUND if round_ < TRIAL_ROUND else furthest
        self.next_round[members] = np.minimum(round_ + np.maximum(np.ceil(np.log2(excess)), 0), latest)
        if round_ == 0 and self.rank < self.first_rows[-1]:
            for member in filter(self._is_empty, members[~is_found]):
                self.relative_error[member] = self.next_round[member] = 0

    def _is_empty(self, member: int) -> bool:
        """Whether the box misses a singular Gaussian's support, or only touches it: no ball fits within both."""
        factor, (lower, upper, _) = self.plan.factor[member], self.plan.intervals
        normals, bounds = np.vstack([factor, -factor]), np.hstack([upper[member], -lower[member]])
        normals, bounds = normals[bounds < UNBOUNDED], bounds[bounds < UNBOUNDED]
        lengths = np.linalg.norm(normals, axis=1)
        sides, distances = np.column_stack([normals / lengths[:, None], np.ones(len(bounds))]), bounds / lengths
        ranges = [(None, None)] * self.rank + [(None, 1)]
        largest_ball = linprog([0] * self.rank + [-1], sides, distances, bounds=ranges)
        return bool(largest_ball.success and largest_ball.x[-1] <= DEPENDENT)


def tallies_for(items: Array, plan: Plan) -> list[Tally]:
    groups = defaultdict[tuple[bytes, bool], list[int]](list)
    for member, (variable, is_one_sided) in enumerate(zip(plan.variable, plan.is_one_sided(), strict=True)):
        groups[variable.tobytes(), is_one_sided].append(member)
    return [Tally(items[members], plan.of_items(members)) for members in map(np.array, groups.values())]


def sample(runner: Runner, tallies: list[Tally], tolerance: float, seed: int) -> None:
    """Every item needs its first round. After that, the end of the time only ends the sampling.

    An item that changes its plan gets a new tally, at the end of the list.
    """
    round_ = 0
    while round_ < len(ROUND_SIZES) and _play_round(runner, tallies, round_, tolerance, seed):
        if round_ == TRIAL_ROUND:
            tallies += [rival for tally in tallies for rival in _better_tallies(runner, tally, tolerance, seed)]
        round_ = min(int(each.next_round.min(where=each.next_round > round_, initial=2**30)) for each in tallies)


def _play_round(runner: Runner, tallies: Sequence[Tally], round_: int, tolerance: float, seed: int) -> bool:
    """False if the time ran out."""
    blocks = (block for tally in tallies for block in _blocks(runner.device, tally, round_, seed))
    # The tasks of a large round for a large batch are too many to hold.
    while some := list(islice(blocks, 256)):
        sums = in_order([task for _, _, tasks in some for task in tasks], runner.device.threads)
        for tally, members, tasks in some:
            parts = []
            for _ in tasks:
                if not round_:
                    runner.watch.checkpoint()
                elif not _has_time(runner.watch):
                    return False
                parts.append(next(sums))
            tally.add(members, reduce(np.logaddexp, parts), round_, tolerance)
    return True


def _better_tallies(runner: Runner, tally: Tally, tolerance: float, seed: int) -> Iterator[Tally]:
    """For the hard items that do better by looking ahead. Their old tally leaves them."""
    is_hard = (tally.next_round > TRIAL_ROUND + 1) & (tally.relative_error > HARD_ERROR)
    for member in np.flatnonzero(is_hard)[:, None]:
        if not _has_time(runner.watch):
            return
        if found := looking_ahead(tally.plan.of_items(member), partial(_has_time, runner.watch)):
            rival, error = Tally(tally.items[member], *found), tally.relative_error[member]
            rival.next_round[0] = TRIAL_ROUND
            # An estimate that is too low has missed rare draws of great weight, and so has its error.
            if (
                _play_round(runner, [rival], TRIAL_ROUND, tolerance, seed)
                and rival.relative_error < error / 2
                and rival.log_probability > tally.log_probability[member] - error
            ):
                tally.next_round[member] = 0
                yield rival


def _has_time(watch: Watch) -> bool:
    try:
        return watch.keep_going()
    except Refusal:
        # Past the deadline, a checkpoint refuses a request. This one has an answer to give.
        if watch.has_time():
            raise
        return False


def _blocks(
    device: Device, tally: Tally, round_: int, seed: int
) -> Iterator[tuple[Tally, Array, list[Callable[[], Array]]]]:
    """The items that are due in this round, a few at a time, with a task for each part of the lattice."""
    due, size = np.flatnonzero(tally.next_round == round_), ROUND_SIZES[round_]
    most = max(LEAST_DRAWS, device.rows_per_block(16 + tally.first_rows[-1])) // SHIFTS
    parts, together = -(-size // most), max(most // size, 1)
    for first in range(0, len(due), together):
        members = due[first : first + together]
        task = partial(_sums, device, tally, members, round_, seed)
        yield tally, members, [partial(task, size * i // parts, size * (i + 1) // parts) for i in range(parts)]


def _sums(device: Device, tally: Tally, members: Array, round_: int, seed: int, start: int, stop: int) -> Array:
    size, drawn, plan = ROUND_SIZES[round_], tally.rank - 1, tally.plan
    factor, tilt, *intervals = (each[members] for each in (plan.factor, plan.tilt, *plan.intervals))
    points = Points(lattice.generator(size, drawn), size, start, stop, _shifts(seed, round_, drawn))
    sides = None if tally.sides is None else tally.sides[members]
    arguments = (factor, Intervals(*intervals), tilt, sides, tally.warp, tally.first_rows, points)
    uploaded = iter(device.upload(arrays_in(arguments)))
    return device.download([log_weight_sums(device, *map_leaves(lambda _: next(uploaded), arguments))])[0]


@lru_cache(64)
def _shifts(seed: int, round_: int, dimension: int) -> Array:
    """Each is uniform on the cube. Along each axis, their places between two lattice points are spread evenly.

    The error is a skewed function of that place, and independent shifts too often all miss its long side.
    """
    size, (order, within, whole) = (
        ROUND_SIZES[round_],
        np.random.default_rng([seed, round_]).random((3, dimension, SHIFTS)),
    )
    result: Array = (np.floor(whole * size) + (np.argsort(order) + within) / SHIFTS) / size
    return result
