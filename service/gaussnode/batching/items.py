"""Picking items out of a batch, and putting items back."""

from collections.abc import Callable
from typing import Any, TypeVar

from gaussnode.engines.arrays import all_true, any_true, with_batch
from gaussnode.engines.protocol import Array, Engine

# An array, a covariance, or any nest of tuples of them, such as a belief.
Tree = TypeVar("Tree")


def arrays_in(tree: Any) -> list[Array]:
    if isinstance(tree, tuple):
        return [array for branch in tree for array in arrays_in(branch)]
    return [tree] if hasattr(tree, "shape") else []


def map_leaves(change: Callable[[Any], Any], tree: Any, having: str = "shape") -> Any:
    """The same nest of tuples, with each leaf that has this attribute changed."""
    if isinstance(tree, tuple):
        branches = [branch if branch is None else map_leaves(change, branch, having) for branch in tree]
        return tuple.__new__(type(tree), branches)
    return change(tree) if hasattr(tree, having) else tree


def batch_length(tree: Any) -> int:
    for branch in tree if isinstance(tree, tuple) else (tree,):
        if hasattr(branch, "shape"):
            length: int = branch.shape[0]
        elif isinstance(branch, tuple):
            length = batch_length(branch)
        else:
            continue
        if length != 1:
            return length
    return 1


def take_items(engine: Engine, tree: Tree, items: Array) -> Tree:
    """These items of the batch. What the batch shares stays shared."""

    def take(leaf: Any) -> Any:
        if hasattr(leaf, "shape"):
            return leaf if leaf.shape[0] == 1 else engine.take(leaf, items)
        return leaf.take(items) if hasattr(leaf, "take") else leaf

    taken: Tree = map_leaves(take, tree, having="__class__")  # Which every leaf has.
    return taken


def replaced(engine: Engine, values: Array, where: Array, others: Array) -> Array:
    """A copy with `others`, in order, in place of the items marked in `where` (B)."""
    copy: Array = engine.xp.asarray(with_batch(engine, values, where.shape[0]), copy=True)
    copy[where] = others
    return copy


def redone(
    engine: Engine, where: Array, results: tuple[Array, ...], slower: Callable[..., tuple[Array, ...]], *inputs: Any
) -> tuple[Array, ...]:
    """`results`, with the items marked in `where` (B) from `slower(*inputs)`. The other items keep every bit."""
    if not any_true(engine, where):
        return results
    if all_true(engine, where):
        return slower(*inputs)
    better = slower(*take_items(engine, inputs, engine.xp.nonzero(where)[0]))
    return tuple(replaced(engine, old, where, new) for old, new in zip(results, better, strict=True))


def refine(engine: Engine, values: Array, where: Array, slower: Callable[..., Array], *inputs: Array) -> Array:
    """Compute the elements marked in `where` again by a `slower` elementwise formula, in place."""
    if any_true(engine, where):
        values[where] = slower(*(engine.xp.broadcast_to(array, where.shape)[where] for array in inputs))
    return values


def is_shared(given: Any) -> bool:
    """Whether all items have the same matrices in this input. One whose vectors may still differ says so itself."""
    return bool(given.shared) if hasattr(given, "shared") else batch_length(given) == 1
