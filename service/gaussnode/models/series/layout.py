"""What the time loops are given, and how they lay out their memory.

A belief is x = mean + factor·z. The first FLAT coordinates of z have a flat prior, and the others are N(shift, I).
Its D + 2 rows are the factor's, the shift and the mean. A slot of the tape holds the belief after one step, the
shift before its columns were compressed, two rows for each reading, and the step's reflectors.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from numba import types

from gaussnode.compiling import Kernel
from gaussnode.engines.kernels.compiled import kernel, source
from gaussnode.engines.kernels.vectors import LANES
from gaussnode.engines.protocol import Array

# The notes of a belief's first row: the factor's columns, how many are flat, how many there were before the step
# compressed them, and the reflections with which it did.
COUNT, FLAT, UNCOMPRESSED, REFLECTIONS = -1, -2, -3, -4
# The notes of a reading's first row, which `reading.py` explains. PIVOT is −1 if z was not turned. If that was done by
# rotations, ALPHA is 0 and PIVOT is the first of their columns. MOVE·f is what the reading adds to z.
PIVOT, ALPHA, GAMMA, NOISE_SD, MOVE, INVERSE_SD, INNOVATION = range(-1, -8, -1)
# Those of its second: the flat coordinate that it was solved for, or −1; where that was before; the sd of the rest of
# the reading; and the residual that went into the mean.
SOLVED, SOLVED_SWAP, SOLVED_SD, SOLVED_MOVE = range(-1, -5, -1)
# The totals of a series. A contradiction is the first step that had one, or −1.
LOG_LIKELIHOOD, CONTRADICTION = range(2)


class Sizes(NamedTuple):
    states: int
    readings: int
    width: int
    """The entries in a row, less its notes."""
    capacity: int
    """The most columns of a factor, beside the flat ones."""
    noises: int
    """The columns of the root of the transition noise."""
    reading_noises: int
    """Those of the root of the observation noise, or 0 if that is given as independent sds."""
    first_step: int
    """Of the window."""
    first_item: int
    last_item: int
    begin: int
    end: int
    """The steps to run, counted from the first of the window."""


class Window(NamedTuple):
    """Some consecutive steps. Each is (items, steps, numbers); the first transition is the first that is made."""

    y: Array
    transition: Array
    transition_offset: Array
    transition_noise: Array
    observation: Array
    observation_offset: Array
    observation_noise: Array
    is_exact: Array
    """1 for an item that may have a reading with no noise."""


def padded(count: int) -> int:
    return -(-count // LANES) * LANES


def work_numbers(states: int, readings: int, width: int) -> int:
    """Enough working memory for any of the loops."""
    wide = width + padded(states) + 2 * padded(readings) + 2 * LANES
    return (4 * states + 3 * readings + 12) * wide


def time_loop(function: Callable[..., None], arrays: type[Any]) -> Kernel:
    """It takes `Sizes`, a `Window` and another tuple of arrays of rank 3, and finds their numbers by address."""
    kinds = ((types.intp, Sizes), (source(3), Window), (source(3), arrays))
    arguments = [types.NamedUniTuple(kind, len(named._fields), named) for kind, named in kinds]
    uses = [Path(__file__).with_name(f"{name}.py") for name in ("layout", "rows", "noise", "reading")]
    return kernel(types.void, *arguments, uses=uses, runs_in_python=_job_size, checks_types=False, _nrt=False)(function)


def _job_size(sizes: Sizes, *_: object) -> int:
    return (sizes.last_item - sizes.first_item) * (sizes.end - sizes.begin) * (sizes.states + sizes.readings) ** 2
