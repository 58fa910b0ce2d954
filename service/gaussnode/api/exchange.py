"""One HTTP request and its response, with a time limit on a peer that stalls."""

import asyncio
import mmap
import sys
from collections.abc import Iterable
from contextlib import suppress

from starlette.types import Message, Receive, Scope, Send

from gaussnode.api import problems
from gaussnode.api.admission import Pool, Shares
from gaussnode.errors import Refusal, refusal
from gaussnode.settings import Settings
from gaussnode.wire.documents import Body, Chunk, even_pieces, too_large

# A peer has `stall_seconds` to move each so many bytes.
PROGRESS_BYTES = 2**18
# A body up to this size takes no share of the memory budget, so small calls never queue.
FREE_BYTES = 2**18
HUGE_BYTES = 24 * 2**20
Headers = list[tuple[bytes, bytes]]


class Disconnected(Exception):
    """The client has gone, or has stopped reading."""


class _StallTimer:
    """Cancels the running task unless restarted in time. `asyncio.timeout` would cost a twentieth of a small call."""

    __slots__ = ("expired", "handle", "seconds", "task")

    def __init__(self, seconds: float) -> None:
        self.seconds, self.task, self.expired = seconds, asyncio.current_task(), False
        self.handle = asyncio.get_running_loop().call_later(seconds, self._expire)

    def _expire(self) -> None:
        assert self.task is not None
        self.expired = self.task.cancel()

    def restart(self) -> None:
        self.stop()
        self.handle = asyncio.get_running_loop().call_later(self.seconds, self._expire)

    def stop(self) -> None:
        self.handle.cancel()
        if self.expired and self.task is not None:
            self.task.uncancel()


def _room_for(declared: int) -> bytearray | mmap.mmap:
    """The allocator keeps no very large buffer, and faulting one in by small pages takes longer than the upload."""
    if declared < HUGE_BYTES or sys.platform != "linux":
        return bytearray()
    room = mmap.mmap(-1, declared, mmap.MAP_PRIVATE)
    # A kernel with no huge pages refuses the advice.
    with suppress(OSError):
        room.madvise(mmap.MADV_HUGEPAGE)
    return room


class Exchange:
    __slots__ = ("code", "engine", "headers", "id", "receive", "scope", "send", "settings", "status", "unread")

    def __init__(self, scope: Scope, receive: Receive, send: Send, settings: Settings) -> None:
        self.scope, self.receive, self.send, self.settings = scope, receive, send, settings
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.id, self.status, self.engine, self.code, self.unread = b"", 0, "none", "", True

    async def read_body(self, shares: Shares, pool: Pool) -> Body:
        declared = int(self.headers.get(b"content-length", 0))
        self._enforce_size(declared)
        if declared > FREE_BYTES:
            await shares.take(pool, declared)
        timer = _StallTimer(self.settings.stall_seconds)
        try:
            first = await self._next_piece()
            self._enforce_size(len(first))
            if not self.unread:
                return first
            body, size, next_mark = _room_for(declared), len(first), PROGRESS_BYTES
            body[:size] = first
            while self.unread:
                piece = await self._next_piece()
                self._enforce_size(size + len(piece))
                body[size : size + len(piece)] = piece
                size += len(piece)
                if size > next_mark:
                    shares.grow(pool, size)
                    timer.restart()
                    next_mark = size + PROGRESS_BYTES
            return body
        except asyncio.CancelledError:
            if not timer.expired:
                raise
            self.unread = False
            raise refusal("upload_timeout", f"The body stalled for {timer.seconds:g} s. Send it again.") from None
        finally:
            timer.stop()

    async def _next_piece(self) -> bytes:
        message = await self.receive()
        if message["type"] == "http.disconnect":
            raise Disconnected
        self.unread = message.get("more_body", False)
        piece: bytes = message.get("body", b"")
        return piece

    def _enforce_size(self, size: int) -> None:
        if size > self.settings.max_body_bytes:
            raise too_large(f"The body has at least {size:,} bytes", self.settings.max_body_bytes, "max_body_bytes")

    async def forward(self, message: Message) -> None:
        """An ASGI `send` that notes the status and adds the request id."""
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", self.id)]
        await self.send(message)

    async def start(self, status: int, headers: Headers) -> None:
        await self.forward({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, chunks: Iterable[Chunk]) -> None:
        try:
            for piece in even_pieces(chunks, PROGRESS_BYTES):
                async with asyncio.timeout(self.settings.stall_seconds):
                    await self.send({"type": "http.response.body", "body": piece, "more_body": True})
        except TimeoutError:
            raise Disconnected from None

    async def end(self, last: bytes = b"") -> None:
        await self.send({"type": "http.response.body", "body": last})

    async def respond(self, headers: Headers, chunks: list[Chunk]) -> None:
        size = sum(map(len, chunks))
        await self.start(200, [*headers, (b"content-length", b"%d" % size)])
        if size <= PROGRESS_BYTES:
            await self.end(b"".join(chunks))
        else:
            await self.write(chunks)
            await self.end()

    async def refuse(self, refused: Refusal, extra: Iterable[tuple[bytes, bytes]] = ()) -> None:
        self.code, body = refused.code, problems.encode(problems.document_of(refused))
        headers = [(b"content-type", problems.MEDIA_TYPE), (b"content-length", b"%d" % len(body)), *extra]
        await self.start(problems.status_of(refused), headers + problems.HEADERS.get(refused.code, []))
        await self.write([body])
        # Many clients read nothing until they have sent everything, and closing on them loses the answer.
        if b"expect" not in self.headers:
            with suppress(TimeoutError, Disconnected):
                async with asyncio.timeout(self.settings.stall_seconds):
                    while self.unread:
                        await self._next_piece()
        await self.end()
