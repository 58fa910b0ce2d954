"""One HTTP request and its response."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from time import monotonic

from starlette.types import Message, Receive, Scope, Send

from gaussnode.allocator import buffer_for
from gaussnode.api import problems
from gaussnode.api.admission import Disconnected, Pool, Shares
from gaussnode.api.connection import Headers, Peer
from gaussnode.errors import Refusal
from gaussnode.settings import Settings
from gaussnode.wire.documents import Body, Chunk, even_pieces, too_large

# A peer has `stall_seconds` to move each so many bytes.
PROGRESS_BYTES = 2**18
# Up to this much takes no share of the memory budget, so small calls never wait for memory.
FREE_BYTES = 2**18
# An upload that will be whole within this time may reserve room for the rest of itself.
QUICK_UPLOAD_SECONDS = 5.0


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, settings: Settings) -> None:
        self.scope, self.receive, self.send, self.settings = scope, receive, send, settings
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.peer: Peer = scope.get("state", {}).get("peer") or Peer()
        self.id, self.status, self.engine, self.code = b"", 0, "none", ""
        self.unread, self.awaits_continue, self.streaming = True, b"expect" in self.headers, False

    async def read_body(self, shares: Shares, pool: Pool) -> Body:
        # Python refuses to convert thousands of digits, even zeros.
        declared = int(self.headers.get(b"content-length", b"").lstrip(b"0") or 0)
        self._enforce_size(declared)
        self.awaits_continue = False
        body, size, arriving = buffer_for(declared), 0, 0.0
        while self.unread:
            if size > FREE_BYTES:
                # A chunked upload is taken to be half of the largest share, until it proves longer.
                expected = declared or (pool.largest_share // 2 if 2 * size < pool.largest_share else pool.capacity)
                is_quick = (expected - size) * arriving < size * QUICK_UPLOAD_SECONDS
                await shares.hold(pool, expected if is_quick else size, expected)
            self.peer.awaited_since, mark = (started := monotonic()), size + PROGRESS_BYTES
            try:
                while self.unread and size <= mark:
                    piece = await self._next_piece()
                    self._enforce_size(size := size + len(piece))
                    body[size - len(piece) : size] = piece
            finally:
                self.peer.awaited_since, arriving = None, arriving + monotonic() - started
        shares.shrink(pool, size)
        return body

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
        """An ASGI `send` that notes the status, adds the request id, and raises if the client has gone."""
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", self.id)]
            if self.awaits_continue:
                # The client may now send its body or not, so its next request could not be told from it.
                message["headers"].append((b"connection", b"close"))
        if self.peer.closed.done():
            raise Disconnected
        await self.send(message)

    async def start(self, status: int, headers: Headers) -> None:
        await self.forward({"type": "http.response.start", "status": status, "headers": headers})

    async def answer(self, headers: Headers, body: bytes) -> None:
        """A whole 200, to a request that has been read."""
        connection = self.peer.connection
        if connection and connection.answer_at_once(self.scope, [*headers, (b"x-request-id", self.id)], body):
            self.status = 200
        else:
            await self.start(200, headers)
            await self.end(body)

    async def write(self, chunks: Iterable[Chunk]) -> None:
        for piece in even_pieces(chunks, PROGRESS_BYTES):
            await self.forward({"type": "http.response.body", "body": piece, "more_body": True})
            # A write waits only if the client is slower than the loop, and the others need their turn regardless.
            await asyncio.sleep(0)

    async def end(self, last: bytes = b"") -> None:
        await self.send({"type": "http.response.body", "body": last})

    async def refuse(self, refused: Refusal, extra: Iterable[tuple[bytes, bytes]] = ()) -> None:
        self.code, problem = refused.code, problems.document_of(refused)
        if self.streaming:
            return await self.end(problems.encode({"error": problem}) + b"\n")
        body = problems.encode(problem)
        headers = [(b"content-type", problems.MEDIA_TYPE), (b"content-length", b"%d" % len(body)), *extra]
        await self.start(problems.status_of(refused), headers + problems.HEADERS.get(refused.code, []))
        await self.forward({"type": "http.response.body", "body": body, "more_body": True})
        # Many clients read nothing until they have sent everything, and closing on them loses the answer.
        with suppress(TimeoutError, Disconnected):
            async with asyncio.timeout(1.0 if self.awaits_continue else self.settings.stall_seconds):
                while self.unread:
                    await self._next_piece()
        return await self.end()
