"""What a formula may ask of the device that runs it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy.typing as npt

# Typed as NumPy's, but it lives on the engine's device: use only what the array API standard has.
Array: TypeAlias = npt.NDArray[Any]
Namespace: TypeAlias = Any
# Results by their path in the answer, such as "gaussian/mean".
Results: TypeAlias = dict[str, Array]

T = TypeVar("T")


class Sums(NamedTuple):
    """Σw (B), Σw·d (B, D) and Σw·ddᵀ (B, D, D). Unless `full`, the last is its diagonal, (B, 1, D)."""

    total: Array
    first: Array
    second: Array


class Engine(Protocol):
    """An array namespace, and the primitives that namespaces lack or run badly.

    Matrices are (B, rows, columns); a batch of 1 pairs with any other. No primitive changes its inputs.
    """

    name: str
    xp: Namespace
    special: Namespace
    """Names and meanings as in `scipy.special`."""

    def upload(self, arrays: Sequence[Array]) -> list[Array]: ...

    def download(self, arrays: Sequence[Array]) -> list[Array]: ...

    def rows_per_block(self, width: int) -> int:
        """How many rows to take at once, when the widest temporary has `width` numbers a row."""

    def arrange(self, block: Array) -> Array:
        """The same values, laid out in memory as this engine works fastest."""

    def take(self, array: Array, items: Array) -> Array:
        """`arrange(array[items])`, in a time that does not grow with the items left out."""

    def store(self, target: Array, block: Array) -> bool:
        """`target[...] = block`. True if it saw on the way that every number is finite."""

    def store_outer(self, target: Array, vectors: Array) -> bool:
        """`store` of vvᵀ for each of these finite `vectors`."""

    def run_all(self, tasks: Sequence[Callable[[], T]]) -> Iterator[T]:
        """Run independent tasks, and give their results in order."""

    def fuse(self, formula: Callable[..., T]) -> Callable[..., T]:
        """Bind an elementwise `formula(xp, *arrays)` to this engine, as one kernel if it can."""

    def fuse_into(
        self, formula: Callable[..., Any], length: int, arrays: Sequence[Array], targets: dict[int, Array]
    ) -> Array:
        """The sum of each of that kernel's results over `length` items. Those numbered in `targets` are stored."""

    def diagonal(self, matrices: Array) -> Array: ...

    def is_symmetric(self, matrices: Array) -> bool:
        """Whether all of them are, exactly."""

    def log_diagonal_sums(self, matrices: Array) -> Array: ...

    def least_determinant(self, lower: Array, matrices: Array) -> float:
        """The least Π Lᵢᵢ²/aᵢᵢ in a batch of factors and their matrices. A failed factor has 0."""

    def dot(self, left: Array, right: Array, triangle: str = "") -> Array:
        """Sum of products over the last axis. `triangle` is as for `matmul`."""

    def matmul(self, left: Array, right: Array, triangle: str = "") -> Array:
        """`triangle` may promise that `left` is "lower" or "upper" triangular."""

    def squared_norms(self, matrices: Array, triangle: str, centres: Array, rows: Array) -> Array:
        """|Wₖ(xₙ − cₖ)|² as (N, K), from triangular `matrices` (K, D, D), `centres` (K, D) and `rows` (N, D).

        A `triangle` of "solve" makes W the inverse of a lower one. Past the range of a double a norm is infinite.
        """

    def points_width(self, count: int, dimension: int) -> int:
        """The numbers a row to size the blocks of `squared_norms` or `centred_sums` by, for so many centres."""

    def centred_sums(self, rows: Array, centres: Array, weights: Array | None, full: bool) -> Sums:
        """With d = x − c, from `rows` (B, N, D), `centres` (B, D) and `weights` (B, N), where 0 removes any row."""

    def gram(self, root: Array, triangle: str = "") -> Array:
        """root rootᵀ, exactly symmetric."""

    def add_gram(self, base: Array, sign: float, root: Array) -> Array:
        """A symmetric `base` plus root rootᵀ, or minus it if `sign` is −1."""

    def cholesky(self, matrices: Array) -> Array:
        """Lower factors, from the lower triangles.

        A failed item has NaN on its diagonal at the first pivot that is not positive.
        """

    def invert_lower(self, lower: Array) -> Array: ...

    def solve_lower(self, lower: Array, columns: Array, transposed: bool = False) -> Array:
        """lower⁻¹ columns, or lower⁻ᵀ columns."""

    def triangularise(self, root: Array) -> Array:
        """Lower L with L Lᵀ = root rootᵀ and no negative diagonal, without forming that product.

        The columns of `root` may differ in size by many orders, and come in any order.
        """

    def eigh(self, matrices: Array) -> tuple[Array, Array]: ...

    def quadratic_features(self, columns: Array) -> Array:
        """(1, x, xᵢxⱼ for j ≤ i) as rows, from x as the columns of (D, N)."""

    def standard_normal(self, seed: int, count: int) -> Array:
        """The draws of NumPy's generator on SFC64, whatever the engine."""

    def sum_by_index(self, indices: Array, values: Array, length: int) -> Array:
        """The sum of the `values` at each index below `length`."""
