"""Checking that the arrays of a request fit together."""

from collections.abc import Collection

from pydantic import BaseModel

from gaussnode.engines.protocol import Array
from gaussnode.errors import Place, refusal
from gaussnode.wire.fields import ROW_AXES, Tensor

# The types of fields that hold no array.
PLAIN = frozenset((type(None), str, tuple, bool, int, float))
# The columns of a factor. Each array may have its own number of them.
RANK_AXIS = "R"


class Batch:
    """The batch axis that some fields share. Lengths that pair up are equal, or 1."""

    __slots__ = ("length", "members", "present", "source")

    def __init__(self) -> None:
        self.length, self.present, self.source = 1, False, ""
        # The arrays that have a part for each item.
        self.members: list[Tensor] = []

    def join(self, tensor: Tensor, pointer: str, hint: str = "", axis: int = 0) -> None:
        self.present, length = True, tensor.values.shape[axis]
        self.members += [tensor] * (length != 1)
        if length == 1 or length == self.length:
            return
        if self.length != 1:
            reason = f"This batch has {length} items, but {self.source} has {self.length}. Make them equal, or 1."
            raise refusal("shape_mismatch", reason + hint, pointer)
        self.length, self.source = length, pointer


class Shapes:
    """Gives each array its place, and holds axes of one name to one length.

    With `all_pairs`, the fields in `rows` have one batch and all the others another, `columns`.
    The fields `apart` are the caller's to check. `pointer` is where `request` lies, if it is part of one.
    """

    def __init__(
        self,
        request: BaseModel,
        rows: Collection[str] = (),
        all_pairs: bool = False,
        apart: Collection[str] = (),
        pointer: str = "",
    ) -> None:
        self.rows, self.all_pairs, self.numbers = Batch(), all_pairs, 0
        self.columns = Batch() if all_pairs else self.rows
        self.lengths: dict[str, int] = {}
        self._sources: dict[str, str] = {}
        self._empty: list[Tensor] = []
        self._hint = ' To pair each with each, set "pairing": "all".' if rows and not all_pairs else ""
        # Distributions first, so that it is the data that is said not to fit.
        data = []
        for name, value in request.__dict__.items():
            if type(value) in PLAIN or name in apart:
                continue
            batch = self.rows if name in rows else self.columns
            if type(value) is Tensor:
                data.append((value, f"{pointer}/{name}", batch))
            else:
                for place, tensor in tensors_in(value, f"{pointer}/{name}"):
                    self._bind(tensor, place, batch)
        for field in data:
            self._bind(*field)
        for tensor in self._empty:
            axes = tuple(self.lengths.setdefault(axis, 0 if axis in ROW_AXES else 1) for axis in tensor.axes)
            tensor.values = tensor.values.reshape(len(tensor.values), *axes)

    def __getitem__(self, axis: str) -> int:
        return self.lengths[axis]

    @property
    def items(self) -> int:
        """What to estimate by. An empty batch counts as one item, since the other side of it is still gone through."""
        return (self.rows.length or 1) * ((self.all_pairs and self.columns.length) or 1)

    def _bind(self, tensor: Tensor, pointer: str, batch: Batch) -> None:
        shape, size = tensor.values.shape, tensor.values.size
        tensor.place = Place(pointer, tensor.batch_axes > 0)
        self.numbers += size
        if tensor.batch_axes:
            batch.join(tensor, pointer, self._hint)
        if not size and tensor.axes and (shape[0] == 0 or tensor.axes[0] in ROW_AXES):
            self._empty.append(tensor)
        for index, axis in enumerate(tensor.axes, 1):
            length = shape[index]
            if length == 0 and (axis not in ROW_AXES or shape[0] == 0):
                if shape[0] == 0 or (shape[1] == 0 and tensor.axes[0] in ROW_AXES):
                    continue
                raise refusal("shape_mismatch", f"Axis {axis} is empty. Send at least one number along it.", pointer)
            if axis not in self.lengths:
                if axis != RANK_AXIS:
                    self.lengths[axis], self._sources[axis] = length, pointer
            elif length != self.lengths[axis]:
                sent, source = shape[1 - tensor.batch_axes :], self._sources[axis]
                wanted = "a square matrix" if source == pointer else f"{axis} = {self.lengths[axis]} as in {source}"
                reason = f"This has shape {sent}, with axes ({', '.join(tensor.axes)}) last. Send {wanted}."
                raise refusal("shape_mismatch", reason, pointer)

    def unbatched(self, value: Array) -> Array:
        """Drop each batch axis that no input had."""
        if self.all_pairs and not self.columns.present:
            value = value[:, 0]
        return value if self.rows.present else value[0, ...]

    def result_numbers(self, outputs: Collection[str], sizes: dict[str, int]) -> int:
        """The numbers in these outputs: so many to an item, or else one."""
        return self.items * sum(sizes.get(name, 1) for name in outputs)


def tensors_in(value: object, pointer: str = "") -> list[tuple[str, Tensor]]:
    """Each array in a request or a part of one, with its pointer."""
    if type(value) is Tensor:
        return [(pointer, value)]
    parts = enumerate(value) if type(value) is list else getattr(value, "__dict__", {}).items()
    found = []
    for name, each in parts:
        if each is None:
            continue
        if type(each) is Tensor:
            found.append((f"{pointer}/{name}", each))
        else:
            found += tensors_in(each, f"{pointer}/{name}")
    return found


def shaped_like(source: object, value: Array) -> Array:
    """A result that has the batch axis of one input, less that axis if the input was sent with none."""
    return value if is_batched(source) else value[0, ...]


def is_batched(value: object) -> bool:
    """Whether a field, or any field within it, was sent with a batch axis."""
    return any(tensor.batch_axes for _, tensor in tensors_in(value))
