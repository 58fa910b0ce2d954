"""What formulas may ask of an engine, and what batching may ask of the device behind it."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy.typing as npt

# Typed as NumPy's, but it lives on the engine's device: use only what the array API standard has.
Array: TypeAlias = npt.NDArray[Any]
# A promise about a matrix, which lets an engine skip its zeros.
Triangle: TypeAlias = Literal["", "lower", "upper"]
LinearMap: TypeAlias = Literal["lower", "upper", "inverse of lower"]
Norms: TypeAlias = Callable[[Array, Array], Array]

T = TypeVar("T")
Formula = TypeVar("Formula", bound=Callable[..., Any])
FUSABLE: list[Callable[..., Any]] = []


def fusable(formula: Formula) -> Formula:
    """Marks a formula that is given to `Engine.fuse`, so that it is compiled and checked at start-up."""
    FUSABLE.append(formula)
    return formula


class Namespace(Protocol):
    """The functions of the array API standard, or of `scipy.special`."""

    inf: float
    nan: float

    def __getattr__(self, name: str) -> Callable[..., Array]: ...


class Sums(NamedTuple):
    """Σw (B), Σw·d (B, D) and Σw·ddᵀ (B, D, D). Unless `full`, the last is its diagonal, (B, 1, D)."""

    total: Array
    first: Array
    second: Array


class Engine(Protocol):
    """An array namespace, and the algebra that namespaces lack or run badly.

    Matrices are (B, rows, columns); a batch of 1 pairs with any other. No method changes its inputs.
    """

    xp: Namespace
    special: Namespace

    def fuse(self, formula: Callable[..., T]) -> Callable[..., T]:
        """An elementwise `formula(xp, *arrays)` as a function of the arrays, which are broadcast and read once."""

    def take(self, array: Array, items: Array) -> Array:
        """`array[items]`, in a time that does not grow with the items left out."""

    def diagonal(self, matrices: Array) -> Array: ...

    def is_symmetric(self, matrices: Array) -> bool:
        """Whether all of them are, exactly."""

    def dot(self, left: Array, right: Array) -> Array:
        """Sum of products over the last axis."""

    def matmul(self, left: Array, right: Array, triangle: Triangle = "") -> Array:
        """`triangle` is that of `left`."""

    def gram(self, root: Array, triangle: Triangle = "") -> Array:
        """root rootᵀ, exactly symmetric."""

    def cholesky(self, matrices: Array) -> Array:
        """Lower factors, from the lower triangles. A failed item has NaN at the first pivot that is not positive."""

    def invert_lower(self, lower: Array) -> Array: ...

    def solve_lower(self, lower: Array, columns: Array, transposed: bool = False) -> Array:
        """lower⁻¹ columns, or lower⁻ᵀ columns."""

    def triangularise(self, root: Array) -> Array:
        """Lower L with L Lᵀ = root rootᵀ and no negative diagonal, by QR, so without forming that product.

        The columns of `root` may differ in size by many orders, and come in any order.
        """

    def eigh(self, matrices: Array) -> tuple[Array, Array]: ...

    def svd(self, matrices: Array) -> tuple[Array, Array, Array]:
        """Of finite matrices (B, M, K): U (B, M, min(M, K)), the values from the largest, and all of Vᵀ (B, K, K)."""

    def squared_norms(self, matrices: Array, kind: LinearMap) -> Norms:
        """For the maps W (K, D, D), the function from centres (K, D) and rows (N, D) to |Wₖ(xₙ − cₖ)|² (N, K).

        Past the range of a double a norm is infinite.
        """

    def centred_sums(self, rows: Array, centres: Array, weights: Array | None, full: bool) -> Sums:
        """With d = x − c, from `rows` (B, N, D), `centres` (B, D) and `weights` (B, N), where 0 removes any row."""

    def quadratic_features(self, columns: Array) -> Array:
        """(1, x, xᵢxⱼ for j ≤ i) as rows, from x as the columns of (D, N)."""

    def sum_by_index(self, indices: Array, values: Array, length: int) -> Array:
        """The sum of the `values` at each index below `length`."""


class Device(Engine, Protocol):
    """An engine with its memory and threads. No formula sees this."""

    name: str
    threads: int

    def upload(self, arrays: Sequence[Array]) -> list[Array]: ...

    def download(self, arrays: Sequence[Array]) -> list[Array]: ...

    def rows_per_block(self, width: int) -> int:
        """How many rows to take at once, when the widest temporary has `width` numbers a row."""

    def points_width(self, count: int, dimension: int) -> int:
        """That width for `squared_norms` or `centred_sums` with so many centres."""

    def arrange(self, block: Array) -> Array:
        """The same values, laid out in memory as this device works fastest."""

    def store(self, target: Array, block: Array) -> None:
        """`target[...] = block`, from that layout to row order."""
