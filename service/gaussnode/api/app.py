"""The app factory, and the routes that are not operations."""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from difflib import get_close_matches
from importlib.metadata import version
from types import FrameType

from fastapi import FastAPI, Request, Response
from joblib import cpu_count
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from gaussnode.api import problems
from gaussnode.api.admission import Admission
from gaussnode.api.gateway import Gateway
from gaussnode.api.logs import AccessLog, logger
from gaussnode.api.metrics import Metrics
from gaussnode.api.pipeline import Service
from gaussnode.api.site import site_with_pages
from gaussnode.api.status import EngineInfo, EnginesInfo, Health, Info
from gaussnode.api.warm_up import WarmUp
from gaussnode.engines.choice import Engines
from gaussnode.engines.plain import PlainEngine
from gaussnode.errors import Refusal, refusal
from gaussnode.loopback import is_loopback
from gaussnode.operations.catalogue import OPERATIONS
from gaussnode.operations.file_table import FileTable
from gaussnode.operations.rehearsal import first_difference
from gaussnode.settings import Limits, Settings


def create_app(settings: Settings | None = None, engines: Engines | None = None) -> Gateway:
    settings = settings or Settings()
    threads = settings.threads or max(1, cpu_count() // settings.workers)
    seeks_gpu = settings.gpu and engines is None
    no_gpu = "its start-up check is still running" if seeks_gpu else "it is turned off by GAUSSNODE_GPU"
    engines = engines or Engines(PlainEngine(threads), why_no_gpu=no_gpu)
    service = Service(settings, engines, Admission(settings, engines.cpu.threads))
    metrics, access_log = Metrics(), AccessLog()

    def announce_engines() -> None:
        if seeks_gpu:
            engines.add_gpu(first_difference)
        names = "CuPy and NumPy" if engines.gpu else f"NumPy alone, because {engines.why_no_gpu}"
        logger.info("Computing on %s", names, extra={"fields": {"threads": engines.cpu.threads}})

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, float]]:
        _drain_on_signals(service)
        if not (settings.api_keys or is_loopback(settings.host)):
            logger.warning("Listening beyond loopback with no keys: set GAUSSNODE_API_KEYS, or anyone may call /v1")
        # Compiling the GPU's kernels can take a minute, and the CPU serves meanwhile.
        check = asyncio.create_task(asyncio.to_thread(announce_engines))
        service.gpu_check.add(check)
        check.add_done_callback(service.gpu_check.discard)
        warm_up, service.is_compiling = WarmUp(engines), True
        loading = asyncio.create_task(asyncio.to_thread(warm_up.run))
        loading.add_done_callback(lambda _: setattr(service, "is_compiling", False))
        yield {"stall_seconds": settings.stall_seconds}
        warm_up.stop()
        # The requests that the server has just cancelled have their 503 to send.
        await asyncio.sleep(0.1)
        access_log.flush()

    site = site_with_pages(lifespan=lifespan, exception_handlers={HTTPException: _as_refusal, Refusal: _as_problem})
    _add_status_routes(site, service, metrics)
    return Gateway(service, site, metrics, access_log)


def _add_status_routes(site: FastAPI, service: Service, metrics: Metrics) -> None:
    engines = service.engines

    @site.get("/health/live")
    async def live() -> Health:
        if engines.gpu is not None and not engines.gpu.is_healthy():
            raise refusal("overloaded", "The GPU context is broken. Restart this process.")
        return Health(status="ok")

    @site.get("/health/ready")
    async def ready() -> Health:
        if service.draining:
            raise refusal("overloaded", "This process is shutting down.")
        return await live()

    @site.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @site.get("/v1/info")
    async def info() -> Info:
        cupy = EngineInfo(available=bool(engines.gpu), reason=engines.why_no_gpu)
        found = EnginesInfo(numpy=EngineInfo(available=True), cupy=cupy)
        limits = {name: getattr(service.settings, name) for name in Limits.model_fields}
        threads, compiling = engines.cpu.threads, service.is_compiling
        return Info(version=version("gaussnode"), engines=found, threads=threads, compiling=compiling, limits=limits)


async def _as_refusal(request: Request, error: HTTPException) -> Response:
    if error.status_code == 405:
        return await _as_problem(request, refusal("method_not_allowed", "This route takes GET."))
    near = get_close_matches(
        request.scope["path"][:100], [f"/v1/{path}" for path in (*OPERATIONS, FileTable.path)], n=1
    )
    advice = f"Did you mean {near[0]}?" if near else "/docs lists the routes."
    return await _as_problem(request, refusal("not_found", f"There is no such route. {advice}"))


async def _as_problem(_: Request, refused: Refusal) -> Response:
    headers = {name.decode(): value.decode() for name, value in problems.HEADERS.get(refused.code, [])}
    if refused.code == "method_not_allowed":
        headers["allow"] = "GET"
    body = problems.encode(problems.document_of(refused))
    return Response(body, problems.status_of(refused), headers, problems.MEDIA_TYPE.decode())


def _drain_on_signals(service: Service) -> None:
    """uvicorn tells the app of a shutdown only once every request is answered, too late to end a fit."""
    if threading.current_thread() is not threading.main_thread():
        return
    for number in (signal.SIGTERM, signal.SIGINT):
        if callable(uvicorns := signal.getsignal(number)):

            def handle(number: int, frame: FrameType | None, then: object = uvicorns) -> None:
                service.draining = True
                then(number, frame)  # type: ignore[operator]

            signal.signal(number, handle)
