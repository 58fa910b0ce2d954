"""Values that are computed on first use."""

from collections.abc import Callable
from functools import wraps
from threading import RLock
from typing import Any, TypeVar

T = TypeVar("T")


def once(method: Callable[[Any], T]) -> Callable[[Any], T]:
    """Keep a method's result. Threads that share the instance wait for the first, so a matrix is inverted only once."""
    name = method.__qualname__

    @wraps(method)
    def cached(self: Any) -> T:
        known = self.__dict__
        if name not in known:
            with known.get("lock") or known.setdefault("lock", RLock()):
                known[name] = known[name] if name in known else method(self)
        result: T = known[name]
        return result

    return cached
