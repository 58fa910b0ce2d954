"""Numba functions that are compiled, or read from Numba's cache, only when they are needed or `load` is called."""

import threading
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import event
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., Any])

# Compiling takes seconds. A kernel that Python can run is spared it for a job this small, until it has taken so long.
PYTHON_NUMBERS, PYTHON_SECONDS = 2**13, 1.0


class Kernel:
    """`options` are Numba's. Without `checks_types`, a call must fit the signature exactly.

    `runs_in_python` may be a function of the arguments that gives the job's size, in place of that of its arrays.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        signature: Any,
        runs_in_python: bool | Callable[..., int] = False,
        checks_types: bool = True,
        **options: object,
    ) -> None:
        self.function, self._signature, self._checks_types, self._options = function, signature, checks_types, options
        self.python_seconds_left = PYTHON_SECONDS if runs_in_python else 0.0
        self._size_of = runs_in_python if callable(runs_in_python) else _numbers_in
        self._compiled: Callable[..., Any] | None = None
        self._lock = threading.Lock()
        KERNELS.append(self)

    @property
    def is_loaded(self) -> bool:
        return self._compiled is not None

    def __call__(self, *arguments: Any) -> Any:
        return (self._compiled or self._call_unloaded)(*arguments)

    def load(self) -> Callable[..., Any]:
        with self._lock:
            if self._compiled is None:
                compiled = self._dispatcher()
                entry = compiled.compile(self._signature)
                compiled.disable_compile()
                self._compiled = compiled if self._checks_types else entry
            return self._compiled

    def load_if_cached(self) -> bool:
        with suppress(_NotCached), event.install_listener("numba:compile", _StopAtCompiling()):
            self.load()
        return self.is_loaded

    def _dispatcher(self) -> Any:
        try:
            return numba.njit(cache=True, no_cfunc_wrapper=True, **self._options)(self.function)
        except RuntimeError:
            # Numba refuses to cache where no folder is writable, as on a read-only file system.
            return numba.njit(no_cfunc_wrapper=True, **self._options)(self.function)

    def _call_unloaded(self, *arguments: Any) -> Any:
        if self.python_seconds_left > 0 and self._size_of(*arguments) <= PYTHON_NUMBERS:
            started = perf_counter()
            originals = [(each, each.copy()) for each in _arrays_in(arguments) if each.flags.writeable]
            try:
                return self.function(*arguments)
            except (ArithmeticError, ValueError):
                # Python raises where the kernel goes on with an infinity or a NaN.
                for array, original in originals:
                    array[...] = original
            finally:
                self.python_seconds_left -= perf_counter() - started
        return self.load()(*arguments)


KERNELS: list[Kernel] = []


def compiled_for(signature: object, **options: Any) -> Callable[[Callable[..., Any]], Kernel]:
    return lambda function: Kernel(function, signature, **options)


def _arrays_in(value: object) -> list[NDArray[Any]]:
    if isinstance(value, tuple):
        return [array for each in value for array in _arrays_in(each)]
    return [value] if isinstance(value, np.ndarray) else []


def _numbers_in(*arguments: object) -> int:
    return sum(each.size for each in _arrays_in(arguments))


class _NotCached(Exception):
    pass


class _StopAtCompiling(event.Listener):  # type: ignore[misc]
    """Numba announces a compilation only after it has looked in its cache, and announces it for every thread."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def on_start(self, _: object) -> None:
        if threading.get_ident() == self._thread:
            raise _NotCached

    def on_end(self, _: object) -> None:
        pass
