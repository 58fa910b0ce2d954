"""`gaussnode serve`."""

import argparse
import gc
import logging
import os
import sys
import tempfile
from contextlib import ExitStack
from typing import TYPE_CHECKING

import uvicorn
from pydantic import ValidationError

from gaussnode.allocator import keep_freed_memory
from gaussnode.api import logs
from gaussnode.settings import Settings

if TYPE_CHECKING:
    from gaussnode.api.gateway import Gateway


def run(options: argparse.Namespace) -> None:
    given = {name: value for name, value in vars(options).items() if name in Settings.model_fields}
    # Workers are new processes, and the environment is what they inherit.
    os.environ.update({f"GAUSSNODE_{name.upper()}": value for name, value in given.items() if value is not None})
    try:
        settings = Settings()
    except ValidationError as error:
        options.parser.error("; ".join(f"{each['loc'][0]}: {each['msg']}" for each in error.errors()))
    _serve(settings)


def _serve(settings: Settings) -> None:
    with ExitStack() as stack:
        if settings.workers > 1:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gaussnode-metrics-"))
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        uvicorn.run(
            "gaussnode.cli.serve:worker_app",
            factory=True,
            host=settings.host,
            port=settings.port,
            workers=settings.workers,
            http="gaussnode.api.connection:Connection",
            ws="none",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            log_config=logs.CONFIG,
            # Longer than the idle time of common load balancers, which otherwise reuse a closing connection.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=settings.shutdown_seconds,
            # Imports take seconds on a busy machine.
            timeout_worker_healthcheck=60,
        )


def worker_app() -> "Gateway":
    # Before the imports start any thread, which would get a heap of its own and pass it on to ours.
    keep_freed_memory()
    from gaussnode.api.app import create_app

    logging.captureWarnings(True)
    # The event loop needs the GIL several times for one small call, and waits this long for it each time.
    sys.setswitchinterval(0.001)
    app = create_app()
    # What start-up made lives for ever, and a request frees its objects by counting: the collector has little to do.
    gc.freeze()
    gc.set_threshold(20_000)
    return app
