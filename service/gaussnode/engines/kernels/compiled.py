"""The options and the types of the CPU engine's kernels."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

from numba import types
from numba.extending import register_jitable

from gaussnode.compiling import Function, Kernel

# Only fused multiply-adds may alter rounding.
OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
_INLINED_FROM = [Path(__file__).with_name(f"{name}.py") for name in ("compiled", "vectors", "panels", "simd")]


def source(rank: int) -> Any:
    """The type of an array that a kernel reads, in any layout."""
    return types.Array(types.float64, rank, "A", readonly=True)


def target(rank: int) -> Any:
    return types.Array(types.float64, rank, "A")


def inlined(function: Function) -> Function:
    """A part of a kernel. Unlike `njit`, this does not compile it again for each constant that it is given."""
    return cast("Function", register_jitable(forceinline=True, no_cfunc_wrapper=True, **OPTIONS)(function))


def kernel(
    result: Any, *arguments: object, uses: Iterable[Path] = (), **options: Any
) -> Callable[[Callable[..., Any]], Kernel]:
    """Numba's cache watches only a kernel's own file, so the cache's name covers the others that it `uses`."""
    version = hashlib.sha256(b"".join(path.read_bytes() for path in (*_INLINED_FROM, *uses))).hexdigest()

    def compiled(function: Callable[..., Any]) -> Kernel:
        function.__qualname__ += f".{version[:12]}"
        return Kernel(function, result(*arguments), **OPTIONS | options)

    return compiled
