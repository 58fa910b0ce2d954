"""Logs as JSON lines. They hold no request data and no keys."""

import asyncio
import logging
import sys
import time
import traceback
from datetime import UTC, datetime
from typing import Any

import orjson

from gaussnode.errors import Refusal, refusal

logger = logging.getLogger("gaussnode")
# Access lines are written together, this long after the first: `logging` would make a small call a fifth slower.
FLUSH_SECONDS = 0.1


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and record.exc_info[1]:
            # Only the kind and the frames: an exception's text may quote the request.
            line["exception"] = type(record.exc_info[1]).__name__
            line["frames"] = [f"{at.filename}:{at.lineno} {at.name}" for at in traceback.extract_tb(record.exc_info[2])]
        return orjson.dumps(line).decode()


CONFIG: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"json": {"()": JsonFormatter}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json"}},
    "root": {"handlers": ["stderr"], "level": "INFO"},
}


def internal_error(error: Exception, request_id: bytes) -> Refusal:
    logger.error("internal error", exc_info=error, extra={"fields": {"request_id": request_id.decode()}})
    return refusal("internal_error", f"This is a bug in the service. Its log has request {request_id.decode()}.")


class AccessLog:
    def __init__(self) -> None:
        self._pending: list[tuple[float, bytes, str, str, int, str, float]] = []

    def record(self, request_id: bytes, route: str, engine: str, status: int, code: str, seconds: float) -> None:
        if not self._pending:
            asyncio.get_running_loop().call_later(FLUSH_SECONDS, self.flush)
        self._pending.append((time.time(), request_id, route, engine, status, code, seconds))

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        lines = [
            orjson.dumps(
                {
                    "time": datetime.fromtimestamp(at, UTC),
                    "level": "info",
                    "message": "request",
                    "request_id": request_id.decode(),
                    "route": route,
                    "engine": engine,
                    "status": status,
                    "code": code or None,
                    "milliseconds": round(1e3 * seconds, 3),
                },
                option=orjson.OPT_APPEND_NEWLINE,
            )
            for at, request_id, route, engine, status, code, seconds in pending
        ]
        # A pipe keeps a write of up to 4 KiB whole, so the lines of several workers do not mix.
        for start in range(0, len(lines), 12):
            sys.stdout.buffer.write(b"".join(lines[start : start + 12]))
            sys.stdout.buffer.flush()
