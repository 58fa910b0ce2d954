"""What the kernels are worth: the same jobs on the plain engine, which serves until they are loaded."""

from functools import partial

from benchmarks.timing import heading, milliseconds, row
from gaussnode.engines.plain import PlainEngine
from tests.support.calls import call


def table(cases, engine):
    heading("With and without the kernels (compute, ms)", "Work", "with", "without", "×")
    for method, count, size in (
        (cases.log_density, 100_000, 16),
        (cases.all_pairs, 10_000, 20),
        (cases.moments, 50_000, 6),
        (cases.observe, 3000, 20),
        (cases.update_log_precision, 500_000, 1),
        (cases.mixture_fit, 30_000, 6),
    ):
        case = method((count,), size)
        fast, plain = (milliseconds(partial(call, own, case.route, **case.request)) for own in (engine, PlainEngine()))
        row(f"{case.route} {case.label}".strip() + f", {count:,} × {size}", fast, plain, plain / fast)
