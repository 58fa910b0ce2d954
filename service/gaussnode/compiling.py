"""Compiling a Numba function at import, so that no request waits for it."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled_for(signature: object, **options: object) -> Callable[[Function], Function]:
    def compiled(function: Function) -> Function:
        try:
            return cast("Function", numba.njit(signature, cache=True, no_cfunc_wrapper=True, **options)(function))
        except RuntimeError:
            # Numba refuses to cache where no folder is writable, as on a read-only file system.
            return cast("Function", numba.njit(signature, no_cfunc_wrapper=True, **options)(function))

    return compiled
