"""Where a call's compute time goes: each of the engine's primitives, and the NumPy and Python between them."""

import time
from collections import Counter

from benchmarks.timing import heading, milliseconds, repeated, row
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.maths.engine import Engine
from gaussnode.maths.watch import Watch
from gaussnode.operations.catalogue import OPERATIONS
from tests.support.calls import LIMITS, copied

# These hand back a function, a view or a number, and do no work.
IDLE = {"upload", "download", "run_all", "fuse", "diagonal", "rows_per_block", "points_width"}


class TimedEngine(NumpyEngine):
    def __init__(self):
        super().__init__()
        self.seconds, self.inside = Counter(), False
        for name in vars(Engine):
            if not name.startswith("_") and name not in IDLE:
                setattr(self, name, self.timed(name, getattr(self, name)))

    def fuse(self, formula):
        return self.timed("fuse", super().fuse(formula))

    def timed(self, name, primitive):
        def call(*arguments, **options):
            if self.inside:
                return primitive(*arguments, **options)
            self.inside, started = True, time.perf_counter()
            result = primitive(*arguments, **options)
            self.seconds[name] += time.perf_counter() - started
            self.inside = False
            return result

        return call


def profile(case):
    """Milliseconds in process, and the shares of them."""
    operation, plain, timed = OPERATIONS[case.route], NumpyEngine(), TimedEngine()
    job = operation.plan(copied(case.request), LIMITS)
    whole = milliseconds(lambda: operation.run(job, plain, Watch()))
    calls = 1 + len(repeated(lambda: operation.run(job, timed, Watch()) and None))
    shares = {name: 1e3 * seconds / calls / whole for name, seconds in timed.seconds.most_common()}
    named = [f"`{name}` {share:.0%}" for name, share in shares.items() if share >= 0.05]
    return whole, ", ".join(named) or "none over 5%", f"{max(0, 1 - sum(shares.values())):.0%}"


def table(profiled):
    heading(
        "Profiles of the missed rows (ms, in process)", "Route", "N × D", "compute", "in primitives", "between them"
    )
    for cells in profiled:
        row(*cells)
