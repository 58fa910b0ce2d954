"""Finding the names in a request, and matching one list of names to another. The server and the client share it."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from gaussnode.wire.documents import Cells, Document


def as_list(value: Any) -> Any:
    return value.read() if type(value) is Cells else value


def wanted_names(document: Document, key: str = "names") -> list[str] | None:
    """Those of the request's model, Gaussian or first summary with any. The request is not yet validated."""
    model, summaries = document.get("model"), document.get("summaries")
    holders = [document.get("gaussian"), model, model.get("gaussians") if type(model) is dict else None]
    for holder in holders + (summaries if type(summaries) is list else []):
        if type(holder) is dict and is_text(names := as_list(holder.get(key))):
            return list(dict.fromkeys(names))
    return None


def is_text(value: Any) -> bool:
    return type(value) is list and set(map(type, value)) == {str}


def loosely(name: str) -> str:
    # macOS writes é as two characters, and other systems as one.
    return unicodedata.normalize("NFC", name.strip().casefold())


def positions(wanted: Sequence[str], offered: Sequence[str]) -> list[int | None]:
    """Where each wanted name is among those offered: as it is, or else but for case and outer spaces.

    It is None unless that leaves one match, which no other wanted name has.
    """
    exact = {name: position for position, name in enumerate(offered)}
    found = [exact.get(name) for name in wanted]
    if None in found:
        spare: dict[str, list[int]] = defaultdict(list)
        taken = set(found)
        for position, name in enumerate(offered):
            spare[loosely(name)] += [position] * (position not in taken)
        rivals = Counter(loosely(name) for name in wanted if name not in exact)
        for index, name in enumerate(wanted):
            if found[index] is None and len(spare[loosely(name)]) == 1 == rivals[loosely(name)]:
                found[index] = spare[loosely(name)][0]
    return found
