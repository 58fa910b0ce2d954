"""The way of every operation's request: bytes, arrays, validated model, engine, formula, arrays, bytes."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from time import perf_counter
from typing import NamedTuple

from gaussnode.api import negotiation
from gaussnode.api.admission import Admission, Disconnected, Shares, overloaded
from gaussnode.api.connection import Headers
from gaussnode.api.exchange import FREE_BYTES, PROGRESS_BYTES, Exchange
from gaussnode.api.logs import logger
from gaussnode.api.threads import RequestThread
from gaussnode.batching.watch import Watch
from gaussnode.engines.choice import Engines
from gaussnode.engines.protocol import Device
from gaussnode.errors import Refusal
from gaussnode.operations.file_table import FileTable
from gaussnode.operations.operation import Operation
from gaussnode.operations.route import Job
from gaussnode.settings import Limits, Settings
from gaussnode.wire.documents import Body, Chunk, Document, too_large

# A job this small takes about a millisecond, and runs on the event loop: a thread would only slow it.
INLINE_WORK, INLINE_RESULTS = 2e7, 2**14
# Estimates go by shapes, and some values take far longer. Such a job starts again in a thread.
INLINE_SECONDS = 0.01
# Decoding is slow only outside the arrays. A body with more there is decoded in a thread.
INLINE_STRUCTURE_BYTES = 2**13
LARGE_WORK = 1e9

Endpoint = Operation | FileTable


class _TooSlowForTheLoop(Exception):
    pass


class Answer(NamedTuple):
    chunks: deque[Chunk]
    compute_seconds: float
    encode_seconds: float


@dataclass
class Service:
    """What the requests of one worker share."""

    settings: Settings
    engines: Engines
    admission: Admission
    draining: bool = False
    gpu_check: set[asyncio.Future[None]] = field(default_factory=set)
    """The start-up check of the GPU, while it runs."""
    is_compiling: bool = False
    """Any request may then wait for a kernel, so none runs on the event loop."""

    @cached_property
    def inline_limits(self) -> Limits:
        smaller = min(self.settings.max_structure_bytes, INLINE_STRUCTURE_BYTES)
        return self.settings.model_copy(update={"max_structure_bytes": smaller})

    async def serve(self, operation: Endpoint, exchange: Exchange) -> None:
        shares = Shares(self.settings, exchange.peer.closed)
        try:
            await _Call(self, operation, exchange, shares).run()
        finally:
            shares.release()


class _Call:
    def __init__(self, service: Service, operation: Endpoint, exchange: Exchange, shares: Shares) -> None:
        self.service, self.operation, self.exchange, self.shares = service, operation, exchange, shares
        headers = exchange.headers
        content = headers.get(b"content-type", b""), headers.get(b"content-encoding", b"")
        self.reading = negotiation.reading_for(*content, isinstance(operation, FileTable))
        self.writing = negotiation.writing_for(headers.get(b"accept", b""), operation.streams)
        self.preference = negotiation.preference_in(exchange.scope["query_string"])
        self.decode_seconds = 0.0

    async def run(self) -> None:
        answer = await self.answer(await self.read())
        size, exchange = sum(map(len, answer.chunks)), self.exchange
        if not exchange.streaming:
            times = (1e3 * self.decode_seconds, 1e3 * answer.compute_seconds, 1e3 * answer.encode_seconds)
            timing = (b"server-timing", b"decode;dur=%.3f, compute;dur=%.3f, encode;dur=%.3f" % times)
            headers = [*self.headers(), timing, (b"content-length", b"%d" % size)]
            if size <= PROGRESS_BYTES:
                return await exchange.answer(headers, b"".join(answer.chunks))
            await exchange.start(200, headers)
        if size > PROGRESS_BYTES:
            await exchange.write(self.freed_as_sent(answer.chunks, size))
        return await exchange.end(b"".join(answer.chunks))

    def headers(self) -> Headers:
        return [(b"content-type", self.writing.media_type), (b"gaussnode-engine", self.exchange.engine.encode())]

    def freed_as_sent(self, chunks: deque[Chunk], size: int) -> Iterator[Chunk]:
        while chunks:
            self.shares.shrink(self.service.admission.work, size)
            size -= len(chunks[0])
            yield chunks.popleft()

    async def read(self) -> Job:
        service, admission = self.service, self.service.admission
        body = await self.exchange.read_body(self.shares, admission.bodies)
        if len(body) > FREE_BYTES:
            await self.shares.hold(admission.inputs, self.reading.growth * len(body))
        elif not (self.operation.plans_slowly or service.is_compiling):
            await admission.loop_turns.take()
            if len(body) <= INLINE_STRUCTURE_BYTES // 8:
                return self.plan(body, service.settings)
            # Whatever is refused under the tighter limit gets its verdict from the thread.
            with suppress(Refusal):
                return self.plan(body, service.inline_limits)
        thread = RequestThread(admission, self.shares)
        job = await thread.run(lambda: self.plan(body, service.settings), len(body) > FREE_BYTES)
        body = b""
        self.shares.shrink(admission.bodies)
        self.shares.shrink(admission.inputs, 8 * job.estimate.inputs)
        return job

    def plan(self, body: Body, limits: Limits) -> Job:
        started = perf_counter()
        job = self.operation.plan(self.reading.decode(body, limits), limits)
        self.decode_seconds = perf_counter() - started
        return job

    async def answer(self, job: Job) -> Answer:
        service, estimate, engines = self.service, job.estimate, self.service.engines
        if self.preference == "gpu" and service.gpu_check:
            _, unfinished = await asyncio.wait(service.gpu_check, timeout=service.settings.queue_seconds)
            if unfinished:
                raise overloaded()
        engine = engines.choose(self.preference, estimate.work, estimate.inputs + estimate.results, estimate.launches)
        engine = engines.cpu if self.operation.cpu_only else engine
        is_small = estimate.work <= INLINE_WORK and estimate.results <= INLINE_RESULTS
        if is_small and engine is not engines.gpu and not (self.operation.streams or service.is_compiling):
            with suppress(_TooSlowForTheLoop):
                return self.compute(job, engine, Watch(partial(_stop_after, perf_counter() + INLINE_SECONDS)))
        memory = estimate.memory(self.writing.bytes_per_number)
        if memory > FREE_BYTES:
            await self.shares.hold(service.admission.work, memory)
        answer = await (self.stream(job, engine) if self.writing.streams else self.compute_in_thread(job, engine))
        self.shares.shrink(service.admission.inputs)
        return answer

    async def compute_in_thread(
        self, job: Job, engine: Device, report: Callable[[int, float], None] | None = None
    ) -> Answer:
        service, limit = self.service, self.service.settings.max_fit_seconds
        thread = RequestThread(service.admission, self.shares)

        def task() -> Answer:
            deadline = perf_counter() + limit

            def checkpoint() -> None:
                thread.checkpoint()
                # A model's fit has a state to return instead.
                if perf_counter() > deadline and not self.operation.streams:
                    slow = too_large("The work was stopped for its time in seconds", limit, "max_fit_seconds")
                    raise overloaded() if thread.has_waited else slow

            watch = Watch(checkpoint, lambda: perf_counter() < deadline and not service.draining, report)
            return self.compute(job, engine, watch)

        return await thread.run(task, job.estimate.work > LARGE_WORK)

    def compute(self, job: Job, engine: Device, watch: Watch) -> Answer:
        started, cpu = perf_counter(), self.service.engines.cpu
        self.exchange.engine = engine.name
        document = self.try_gpu(job, watch) if engine is self.service.engines.gpu else None
        if document is None:
            self.exchange.engine = cpu.name
            document = self.operation.run(job, cpu, watch)
        # A job that returned what it had at the deadline must not then be refused for it.
        computed, chunks, is_in_time = perf_counter(), deque[Chunk](), watch.has_time()
        for index, chunk in enumerate(self.writing.encode(document)):
            chunks.append(chunk)
            if is_in_time and index > 1 and len(chunk) > FREE_BYTES:
                watch.checkpoint()
        return Answer(chunks, computed - started, perf_counter() - computed)

    def try_gpu(self, job: Job, watch: Watch) -> Document | None:
        """None if the CPU should do the job instead."""
        gpu = self.service.engines.gpu
        assert gpu is not None
        try:
            return self.operation.run(job, gpu, watch)
        except (Refusal, Disconnected):
            raise
        except Exception as error:
            # A full card gives a MemoryError from CuPy's pool, and a RuntimeError from any CUDA library.
            if self.preference == "gpu" and not isinstance(error, MemoryError | RuntimeError):
                raise
            fields = {"request_id": self.exchange.id.decode()}
            logger.warning("the GPU failed", exc_info=error, extra={"fields": fields})
        # Out of the handler, where the traceback no longer holds the device's arrays.
        with suppress(RuntimeError):
            gpu.release_memory()
        if self.preference == "gpu":
            raise overloaded()
        return None

    async def stream(self, job: Job, engine: Device) -> Answer:
        """Send a line for each sweep. A refusal before the first line is an ordinary problem."""
        loop, exchange = asyncio.get_running_loop(), self.exchange
        lines: asyncio.Queue[bytes | None] = asyncio.Queue()

        def report(iteration: int, cost: float) -> None:
            loop.call_soon_threadsafe(lines.put_nowait, negotiation.progress_line(iteration, cost))

        work = asyncio.create_task(self.compute_in_thread(job, engine, report))
        work.add_done_callback(lambda _: lines.put_nowait(None))
        try:
            while line := await lines.get():
                if not exchange.streaming:
                    await exchange.start(200, [*self.headers(), (b"x-accel-buffering", b"no")])
                    exchange.streaming = True
                await exchange.write([line])
        except BaseException as error:
            # After a disconnection the thread stops by itself, and its memory is in use until it has.
            if not isinstance(error, Disconnected):
                work.cancel()
            await asyncio.gather(work, return_exceptions=True)
            raise
        else:
            return work.result()
        finally:
            # Its error would otherwise keep this frame, and the request's arrays, alive.
            del work


def _stop_after(deadline: float) -> None:
    if perf_counter() > deadline:
        raise _TooSlowForTheLoop
