"""What the commands tell the user. It all goes to stderr, since stdout is the model or the answers."""

import sys
from collections.abc import Sequence

from gaussnode.errors import quoted

MOST_LISTED = 12
NOTES: list[str] = []


class Failure(Exception):
    """The command cannot go on. Its text says why, and what to do."""


def say(message: str) -> None:
    """One line, whatever a file's name or a server's answer holds."""
    print("gaussnode:", "".join(each if each.isprintable() else " " for each in message), file=sys.stderr)


def note(message: str) -> None:
    """Said once the command has succeeded, so that a failure is one line."""
    NOTES.append(message)


def listed(names: Sequence[str], most: int = MOST_LISTED) -> str:
    return ", ".join(map(quoted, names[:most])) + f" and {len(names) - most:,} more" * (len(names) > most)
