"""What a job will cost, from its shapes alone."""

from typing import NamedTuple

from gaussnode.operations.jobs.inputs import GivenGaussian
from gaussnode.operations.shapes import Shapes
from gaussnode.settings import Limits
from gaussnode.wire.documents import too_large

# What an elementwise pass over one number costs, in the floating-point operations of a matrix product.
PASS = 20
# The array operations of a typical job that does not iterate.
LAUNCHES = 150
# What Python spends on each entry of a list of Gaussians or summaries.
LIST_ENTRY_WORK, LIST_ENTRY_LAUNCHES = 2_000_000, 50


class Estimate(NamedTuple):
    """The limits, admission, running inline and the choice of engine all read it."""

    dimension: int
    inputs: int
    results: int
    work: float
    scratch: int = 0
    """Numbers held at once beside the inputs and results, apart from cache-sized blocks."""
    launches: int = LAUNCHES
    """About how many kernels a GPU would run. Each costs microseconds, however little it does."""
    low_rank_dimension: int = 0
    """Of a Gaussian that never becomes a full matrix. `dimension` is then that of the largest matrix that is made."""
    remedy: str = ""
    """What makes the job smaller, if that is not to split its batch."""

    def memory(self, bytes_per_result: int) -> int:
        return 8 * self.scratch + bytes_per_result * self.results

    def enforce(self, limits: Limits) -> None:
        if self.dimension > limits.max_dimension:
            what = f"The dimension is {self.dimension:,}"
            remedy = self.remedy or "If this is a batch, add its axis."
            raise too_large(what, limits.max_dimension, "max_dimension", remedy)
        if self.low_rank_dimension > limits.max_low_rank_dimension:
            what = f"The dimension is {self.low_rank_dimension:,}"
            raise too_large(what, limits.max_low_rank_dimension, "max_low_rank_dimension", "Take a marginal.")
        if self.inputs > limits.max_input_numbers:
            raise too_large(f"The request has {self.inputs:,} numbers", limits.max_input_numbers, "max_input_numbers")
        if self.results > limits.max_result_numbers:
            what, remedy = f"The result would have {self.results:,} numbers", "Split the batch, or narrow `outputs`."
            raise too_large(what, limits.max_result_numbers, "max_result_numbers", remedy)
        smaller = self.remedy or "Split the request."
        if self.work > limits.max_work:
            raise too_large(f"The work would be about {self.work:.3g} operations", limits.max_work, "max_work", smaller)
        if 8 * self.scratch > limits.max_scratch_bytes:
            what = f"The work would need about {8 * self.scratch:,} bytes"
            raise too_large(what, limits.max_scratch_bytes, "max_scratch_bytes", smaller)


def matrix_work(dimension: int) -> int:
    """Checking, factorising and inverting one matrix."""
    return dimension**2 * (dimension + 4 * PASS)


def reading_work(given: GivenGaussian) -> int:
    if given.form == "variance":
        return PASS * given.spread.size
    return given.matrices * covariance_work(given)


def covariance_work(given: GivenGaussian) -> int:
    """Reading one covariance that is not diagonal."""
    dimension, columns = given.spread.shape[1:]
    if given.is_linear:
        return int(given.matrix_size * (4 * columns + 4 * PASS))
    return matrix_work(dimension) + int(4 * dimension**2 * (dimension + columns) * (given.form == "covariance_factor"))


def sized_for(estimate: Estimate, *given: GivenGaussian) -> Estimate:
    """With the limit on the dimension that suits these Gaussians, which are all low-rank or all not."""
    if not given[0].is_linear:
        return estimate
    return estimate._replace(
        dimension=max(each.spread.shape[2] for each in given), low_rank_dimension=given[0].dimension
    )


def matrix_scratch(dimension: int) -> int:
    """The factors and temporaries of one matrix."""
    return 6 * dimension**2


def reading_scratch(given: GivenGaussian, whole: bool = False) -> int:
    """`whole` if every item's factors are held at once."""
    # Even one row, met with each of them, has a vector for each.
    vectors = 4 * max(len(given.vector), given.matrices) * int(given.vector.shape[1]) * whole
    if given.form == "variance":
        return vectors
    return vectors + (given.matrices if whole else 1) * 6 * given.matrix_size


def list_work(entries: int, items: int, dimension: int) -> int:
    """What Python spends on the entries of a list of Gaussians or summaries, again for each block of the batch."""
    return entries * LIST_ENTRY_WORK * (1 + min(items, items * entries * dimension**2 // 2**16))


def gaussian_estimate(shapes: Shapes, dimension: int, returned: int, matrices: int) -> Estimate:
    """For an operation that works through so many `matrices`, and returns Gaussians of `returned` coordinates."""
    results = shapes.items * (returned + returned**2 + 1)
    work = max(matrices, 1) * 3 * matrix_work(dimension) + PASS * results + shapes.items * dimension**2
    return Estimate(dimension, shapes.numbers, results, work, 2 * matrix_scratch(dimension))
