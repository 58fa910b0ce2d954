"""The way of every operation's request: bytes, arrays, validated model, engine, formula, arrays, bytes."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from gaussnode.api import negotiation, problems
from gaussnode.api.admission import Admission, Shares, overloaded
from gaussnode.api.exchange import FREE_BYTES, Disconnected, Exchange
from gaussnode.api.logs import internal_error
from gaussnode.api.negotiation import Writing
from gaussnode.engines.choice import Engines, Preference
from gaussnode.errors import Refusal
from gaussnode.maths.engine import Engine
from gaussnode.maths.models.loop import Watch
from gaussnode.operations.operation import Job, Operation
from gaussnode.settings import Settings
from gaussnode.wire.documents import Chunk, Document

# A job this small takes about a millisecond, and runs on the event loop: a thread would only slow it.
INLINE_WORK, INLINE_RESULTS = 2e7, 2**14


class Answer(NamedTuple):
    chunks: list[Chunk]
    engine: str
    compute_seconds: float
    encode_seconds: float


@dataclass
class Service:
    """What the requests of one worker share."""

    settings: Settings
    engines: Engines
    admission: Admission
    draining: bool = False

    async def serve(self, operation: Operation, exchange: Exchange) -> None:
        shares = Shares()
        try:
            await _Call(self, operation, exchange, shares).run()
        finally:
            shares.release()


class _Call:
    def __init__(self, service: Service, operation: Operation, exchange: Exchange, shares: Shares) -> None:
        self.service, self.operation, self.exchange, self.shares = service, operation, exchange, shares
        headers = exchange.headers
        self.reading = negotiation.reading_for(headers.get(b"content-type", b""), headers.get(b"content-encoding", b""))
        self.writing: Writing = negotiation.writing_for(headers.get(b"accept", b""), operation.streams)
        self.preference: Preference = negotiation.preference_in(exchange.scope["query_string"])
        self.decode_seconds, self.abandoned = 0.0, False

    async def run(self) -> None:
        service, exchange = self.service, self.exchange
        job = await self.read()
        estimate = job.estimate
        engine = service.engines.choose(self.preference, estimate.work, estimate.inputs + estimate.results)
        engine = service.engines.cpu if job.cpu_only else engine
        exchange.engine = engine.name
        small = estimate.work <= INLINE_WORK and estimate.results <= INLINE_RESULTS
        if small and not job.watched and engine is service.engines.cpu:
            answer = self.compute(job, engine, None)
        else:
            if estimate.memory > FREE_BYTES:
                await self.shares.take(service.admission.work, estimate.memory)
            if self.writing.streams:
                return await self.stream(job, engine)
            answer = await self.compute_in_thread(job, engine, None)
            self.shares.shrink(service.admission.inputs)
        del job
        exchange.engine = answer.engine
        times = (1e3 * self.decode_seconds, 1e3 * answer.compute_seconds, 1e3 * answer.encode_seconds)
        timing = (b"server-timing", b"decode;dur=%.3f, compute;dur=%.3f, encode;dur=%.3f" % times)
        return await exchange.respond([*self.headers(), timing], answer.chunks)

    def headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"content-type", self.writing.media_type), (b"gaussnode-engine", self.exchange.engine.encode())]

    async def read(self) -> Job:
        admission, settings = self.service.admission, self.service.settings
        body = await self.exchange.read_body(self.shares, admission.bodies)

        def plan() -> Job:
            started = perf_counter()
            job = self.operation.plan(self.reading.decode(body, settings), settings)
            self.decode_seconds = perf_counter() - started
            return job

        if len(body) <= self.reading.inline_bytes:
            return plan()
        if len(body) > FREE_BYTES:
            await self.shares.take(admission.inputs, self.reading.growth * len(body))
        job = await admission.in_thread(plan)
        body = b""
        self.shares.shrink(admission.bodies)
        self.shares.shrink(admission.inputs, 8 * job.estimate.inputs)
        return job

    def compute(self, job: Job, engine: Engine, report: Callable[[int, float], None] | None) -> Answer:
        service, started = self.service, perf_counter()
        watch = Watch(service.settings.max_fit_seconds, self.is_interrupted, report) if job.watched else None
        try:
            document = self.operation.run(job, engine, watch)
        except MemoryError:
            if engine is service.engines.cpu or service.engines.gpu is None:
                raise overloaded() from None
            document = None
        if document is None:
            # Out of the handler, where the traceback no longer holds the device's arrays.
            assert service.engines.gpu is not None
            service.engines.gpu.release_memory()
            if self.preference == "gpu":
                raise overloaded()
            engine = service.engines.cpu
            document = self.operation.run(job, engine, watch)
        computed = perf_counter()
        chunks = self.writing.encode({"result": document} if self.writing.streams else document)
        return Answer(chunks, engine.name, computed - started, perf_counter() - computed)

    def is_interrupted(self) -> bool:
        return self.abandoned or self.service.draining

    async def compute_in_thread(self, job: Job, engine: Engine, report: Callable[[int, float], None] | None) -> Answer:
        def task() -> Answer:
            if self.abandoned:
                raise Disconnected
            return self.compute(job, engine, report)

        listener = asyncio.create_task(self.notice_departure())
        try:
            answer = await self.service.admission.in_thread(task)
        finally:
            listener.cancel()
        if self.abandoned:
            raise Disconnected
        return answer

    async def notice_departure(self) -> None:
        # The body has been read, so the only message left is the client's leaving.
        await self.exchange.receive()
        self.abandoned = True

    async def stream(self, job: Job, engine: Engine) -> None:
        """Progress lines, then the result. A refusal before the first line is an ordinary problem."""
        loop, exchange = asyncio.get_running_loop(), self.exchange
        lines: asyncio.Queue[Document | None] = asyncio.Queue()

        def report(iteration: int, cost: float) -> None:
            loop.call_soon_threadsafe(lines.put_nowait, {"iteration": iteration, "cost": cost})

        work = asyncio.create_task(self.compute_in_thread(job, engine, report))
        work.add_done_callback(lambda _: lines.put_nowait(None))
        try:
            line = await lines.get()
            if line is None:
                work.result()
            await exchange.start(200, [*self.headers(), (b"x-accel-buffering", b"no")])
            while line is not None:
                await exchange.write([*self.writing.encode(line), b"\n"])
                line = await lines.get()
        except BaseException:
            self.abandoned = True
            await asyncio.gather(work, return_exceptions=True)
            raise
        try:
            last = work.result().chunks
        except Disconnected:
            raise
        except Exception as error:
            refused = error if isinstance(error, Refusal) else internal_error(error, exchange.id)
            exchange.code = refused.code
            last = [problems.encode({"error": problems.document_of(refused)})]
        await exchange.write([*last, b"\n"])
        await exchange.end()
