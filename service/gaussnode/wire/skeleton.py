"""The skeleton of a JSON array: its text less its numbers and white space, with null as `n`.

`bytes.translate` does the same at half the cost of parsing the numbers, and this at a sixth.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from gaussnode.engines.compiled import kernel
from gaussnode.maths.engine import Array

_BYTES, _WORDS = (types.Array(kind, 1, "C") for kind in (types.uint8, types.uint64))
_TEXT = types.Array(types.uint8, 1, "C", readonly=True)
_SKIPPED = b"0123456789+-.eE \t\r\nul"
# Below this, the calls into the kernels cost more than they save.
KERNELS_PAY = 2**12


def skeleton_of(text: memoryview) -> bytes:
    if len(text) < KERNELS_PAY:
        return text.tobytes().translate(None, _SKIPPED)
    characters = np.frombuffer(text, np.uint8)
    marks = np.zeros(-(-len(text) // 64) * 64, np.uint8)
    _mark(characters, marks)
    words = np.packbits(marks, bitorder="little").view(np.uint64)
    return marks[: _gather(characters, words, marks)].tobytes()


@kernel(types.void, _TEXT, _BYTES)
def _mark(characters: Array, marks: Array) -> None:
    """Comparisons alone, with no branch or table, so that the loop runs on SIMD registers."""
    for at in range(len(characters)):
        c = characters[at]
        number = ((c >= 48) & (c <= 57)) | (c == 43) | (c == 45) | (c == 46) | (c == 69) | (c == 101)
        space = (c == 32) | (c == 9) | (c == 10) | (c == 13)
        marks[at] = not (number | space | (c == 117) | (c == 108))


@intrinsic  # type: ignore[untyped-decorator]
def _lowest_bit(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], context.get_constant(types.boolean, True))

    return types.uint64(word), generate


@kernel(types.uint64, _TEXT, _WORDS, _BYTES)
def _gather(characters: Array, words: Array, kept: Array) -> int:
    count, one = np.uint64(0), np.uint64(1)
    for index in range(len(words)):
        word = words[index]
        while word:
            kept[count] = characters[np.uint64(64 * index) + _lowest_bit(word)]
            count, word = count + one, word & (word - one)
    return int(count)
