"""Sums over many rows, taken about a centre near their mean so that little cancels."""

from collections.abc import Callable
from functools import partial

from gaussnode.batching.blocks import Results, Runner
from gaussnode.engines.arrays import any_true, share_of
from gaussnode.engines.protocol import Array, Sums

SAMPLE_ROWS = 128
# Each pass brings a centre fifteen digits nearer, so this many reach any mean whose squares a double holds.
MOST_PASSES = 24


def sum_over_rows(
    runner: Runner, formula: Callable[[Array, Array | None], Results], x: Array, weights: Array | None, width: int
) -> Results:
    """Add up `formula` over blocks of the rows of `x` (B, N, D) and `weights` (B, N), left as they lie."""
    if x.shape[1] <= runner.device.rows_per_block(width):
        return formula(x, weights)
    swap = partial(runner.device.xp.permute_dims, axes=(1, 0, 2))

    def of_block(rows: Array, shares: Array | None) -> Results:
        return formula(swap(rows), None if shares is None else shares.mT)

    return runner.sum(of_block, [swap(x), None if weights is None else weights.mT], width, arrange=False)


def centred_sums(runner: Runner, x: Array, weights: Array | None, full: bool = True) -> tuple[Array, Sums]:
    """A centre within an sd of the mean of the rows (B, N, D), and their sums about it.

    The mean of a few rows is nearly always near enough, which saves the first of the usual two passes.
    """
    engine, xp, step = runner.device, runner.device.xp, max(x.shape[1] // SAMPLE_ROWS, 1)
    sample = x[:, ::step, :], xp.zeros((1, x.shape[2])), None if weights is None else weights[:, ::step]
    total, first, _ = engine.centred_sums(*sample, False)
    centre = share_of(engine, first, total[:, None])
    width = engine.points_width(centre.shape[0], x.shape[2])
    # Each block's matrix of sums is written out and added up, which only a block of many rows repays.
    while full and width > 1 and engine.rows_per_block(width) < 2 * x.shape[2]:
        width //= 2

    def about_centre(rows: Array, shares: Array | None) -> Results:
        return engine.centred_sums(rows, centre, shares, full)._asdict()

    for passes_left in reversed(range(MOST_PASSES)):
        total, first, second = sums = Sums(**sum_over_rows(runner, about_centre, x, weights, width))
        shift = share_of(engine, first, total[:, None])
        far = 2 * first * shift >= (engine.diagonal(second) if full else second[:, 0, :])
        if not (passes_left and any_true(engine, far) and any_true(engine, far & (centre + shift != centre))):
            break
        centre = xp.where(far, centre + shift, centre)
    return centre, sums
