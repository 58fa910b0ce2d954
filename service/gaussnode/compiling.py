"""Compiling a Numba function at import, so that no request waits for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])
_is_deferred = ContextVar("is_deferred", default=False)


@contextmanager
def compiling_at_first_call() -> Iterator[None]:
    """For the imports of a command that runs one job, which needs only a few of the kernels."""
    token = _is_deferred.set(True)
    try:
        yield
    finally:
        _is_deferred.reset(token)


def compiled_for(signature: object, **options: object) -> Callable[[Function], Function]:
    def compiled(function: Function) -> Function:
        @cache
        def kernel() -> Any:
            try:
                return numba.njit(signature, cache=True, no_cfunc_wrapper=True, **options)(function)
            except RuntimeError:
                # Numba refuses to cache where no folder is writable, as on a read-only file system.
                return numba.njit(signature, no_cfunc_wrapper=True, **options)(function)

        return cast("Function", (lambda *arguments: kernel()(*arguments)) if _is_deferred.get() else kernel())

    return compiled
