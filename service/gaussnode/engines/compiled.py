"""Compiling a Numba kernel."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])
# Only fused multiply-adds may alter rounding.
OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}


def inlined(function: Function) -> Function:
    """A function that only kernels call."""
    return cast("Function", numba.njit(forceinline=True, **OPTIONS)(function))


def kernel(result: Any, *arguments: object, exact: bool = False) -> Callable[[Function], Function]:
    """Compile for these types at import, so that no request waits for it. `exact` rounds every operation."""
    options = OPTIONS | {"fastmath": False} if exact else OPTIONS

    def compiled(function: Function) -> Function:
        try:
            return cast("Function", numba.njit(result(*arguments), cache=True, **options)(function))
        except RuntimeError:
            # Numba refuses to cache where no folder is writable, as on a read-only file system.
            return cast("Function", numba.njit(result(*arguments), **options)(function))

    return compiled
