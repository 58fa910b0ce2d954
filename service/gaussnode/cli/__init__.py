"""The `gaussnode` command. A subcommand's module is imported only when it runs, so that each starts quickly."""

import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from gaussnode.cli.arguments import parser
from gaussnode.cli.messages import NOTES, Failure, say
from gaussnode.errors import Refusal

# As a shell reports a program that SIGINT or SIGPIPE ended.
INTERRUPTED, PIPE_CLOSED = 130, 141


def main(arguments: Sequence[str] | None = None) -> None:
    options = parser().parse_args(arguments)
    NOTES.clear()
    # Importing and compiling make many objects and little garbage. Looking for it less often saves a tenth of the time.
    gc.set_threshold(100_000)
    try:
        import_module(f"gaussnode.cli.{options.command}").run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        # The reader has all that it wants, as `head` does. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(PIPE_CLOSED)
    except (Failure, Refusal, OSError, MemoryError) as error:
        say(f"error: {_reason(error)}")
        sys.exit(1)
    for message in NOTES:
        say(message)


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return "There is not enough memory. Use fewer rows or columns." if isinstance(error, MemoryError) else str(error)
