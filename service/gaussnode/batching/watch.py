"""How the caller follows a long computation, and ends it early."""

from collections.abc import Callable
from typing import NamedTuple


class Watch(NamedTuple):
    checkpoint: Callable[[], None] = lambda: None
    """Called between blocks and between iterations. It may wait, or raise to end the computation."""
    has_time: Callable[[], bool] = lambda: True
    """False once a model's fit should return the state that it has."""
    report: Callable[[int, float], None] | None = None
    """Given the number and the cost of each of a model's iterations."""

    def keep_going(self) -> bool:
        self.checkpoint()
        return self.has_time()
