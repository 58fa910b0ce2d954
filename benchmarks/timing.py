"""Clocks and tables."""

import statistics
import time

import numpy as np


def repeated(measure, seconds=0.4, least=5):
    """The results of several calls after one to warm up. A slow call is made fewer times."""
    started = time.perf_counter()
    measure()
    least, results, started = 1 if time.perf_counter() - started > 1.5 else least, [], time.perf_counter()
    while len(results) < least or (time.perf_counter() - started < seconds and len(results) < 300):
        results.append(measure())
    return results


def elapsed(function):
    started = time.perf_counter()
    function()
    return 1e3 * (time.perf_counter() - started)


def milliseconds(function, seconds=0.4):
    """The median time of a call."""
    return statistics.median(repeated(lambda: elapsed(function), seconds))


def require_same(ours, theirs, who, tolerance=1e-6):
    np.testing.assert_allclose(np.squeeze(np.asarray(theirs)), np.squeeze(ours), tolerance, 1e-8, err_msg=who)


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}" if value >= 1 else f"{value:.2g}"


def verdict(ratio, target):
    return figure(ratio) if target is None or ratio >= target else f"**{ratio:.2f}** (missed {target:g})"


def heading(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print(
        "| " + " | ".join(figure(cell) if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )
