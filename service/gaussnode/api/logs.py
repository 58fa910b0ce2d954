"""Logs as JSON lines. They hold no request data and no keys."""

import logging
import traceback
from datetime import UTC, datetime
from typing import Any

import orjson

from gaussnode.errors import Refusal, refusal

logger = logging.getLogger("gaussnode")
access_logger = logging.getLogger("gaussnode.access")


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
    "handlers": {
        name: {"class": "logging.StreamHandler", "formatter": "json", "stream": f"ext://sys.{name}"}
        for name in ("stdout", "stderr")
    },
    "loggers": {access_logger.name: {"handlers": ["stdout"], "propagate": False}},
    "root": {"handlers": ["stderr"], "level": "INFO"},
}


def internal_error(error: Exception, request_id: bytes) -> Refusal:
    logger.error("internal error", exc_info=error, extra={"fields": {"request_id": request_id.decode()}})
    return refusal("internal_error", f"This is a bug in the service. Its log has request {request_id.decode()}.")
