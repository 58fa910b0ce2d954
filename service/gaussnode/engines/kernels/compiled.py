"""Compiling a Numba kernel."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding
from numba import types

from gaussnode.maths import elementwise

Function = TypeVar("Function", bound=Callable[..., Any])
# Only fused multiply-adds may alter rounding.
OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
# Most loops here make a few trips. Unrolled for long runs, they are up to twice as slow, and slow to compile.
binding.set_option("", "--unroll-runtime=false")

# Numba's cache watches only the file that a kernel is in, so the cache's name covers those that kernels call into.
_CALLED = [Path(__file__).with_name(f"{name}.py") for name in ("compiled", "addresses", "vectors", "panels", "simd")]
_VERSION = hashlib.sha256(b"".join(path.read_bytes() for path in (*_CALLED, Path(elementwise.__file__)))).hexdigest()


def source(rank: int) -> Any:
    """The type of an array that a kernel reads, in any layout."""
    return types.Array(types.float64, rank, "A", readonly=True)


def target(rank: int) -> Any:
    return types.Array(types.float64, rank, "A")


def inlined(function: Function) -> Function:
    """A function that only kernels call."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast("Function", numba.njit(forceinline=True, **wrappers, **OPTIONS)(function))


def kernel(result: Any, *arguments: object, exact: bool = False, brief: bool = False) -> Callable[[Function], Function]:
    """Compile for these types at import, so that no request waits for it.

    `exact` rounds every operation. A `brief` kernel keeps the GIL, since getting it back could take far longer.
    """
    options = OPTIONS | {"no_cfunc_wrapper": True, "nogil": not brief} | ({"fastmath": False} if exact else {})

    def compiled(function: Function) -> Function:
        function.__qualname__ += f".{_VERSION[:12]}"
        try:
            return cast("Function", numba.njit(result(*arguments), cache=True, **options)(function))
        except RuntimeError:
            # Numba refuses to cache where no folder is writable, as on a read-only file system.
            return cast("Function", numba.njit(result(*arguments), **options)(function))

    return compiled
