"""One client's connection: uvicorn's HTTP protocol, with the limits and the repairs that it lacks."""

import asyncio
from time import monotonic
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from gaussnode.api import problems
from gaussnode.errors import Refusal, refusal

MAX_HEADER_BYTES = 2**16
Headers = list[tuple[bytes, bytes]]


class Peer:
    """What a request knows of its connection, which puts this in its ASGI state."""

    def __init__(self) -> None:
        self.closed: asyncio.Future[None] = asyncio.Future()
        self.awaited_since: float | None = monotonic()
        """Since when the service has been waiting for headers, or for the next part of a body."""
        self.refusal: Refusal | None = None
        """What the connection answered by itself, before it closed."""
        self.connection: Connection | None = None


class _Flow(FlowControl):
    """Reads no more while pipelined requests wait. uvicorn's own would queue them without limit."""

    def __init__(self, connection: "Connection") -> None:
        super().__init__(connection.transport)
        self.pipeline = connection.pipeline

    def resume_reading(self) -> None:
        if self.read_paused and not self.pipeline:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.stall_seconds: float = self.app_state["stall_seconds"]
        self.peer = Peer()
        self.app_state = {"peer": self.peer}
        self.header_bytes, self.in_headers, self.upgrading = 0, False, False
        self.drained_at = monotonic()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow, self.peer.connection = _Flow(self), self
        self.end_if_stalled()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.watchdog.cancel()
        self.peer.connection = None
        self.peer.closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self.peer.awaited_since is None and self.is_idle():
            self.peer.awaited_since = monotonic()
        self.header_bytes += len(data)
        while data:
            try:
                self.parser.feed_data(data)
                data = b""
            except httptools.HttpParserUpgrade as upgrade:
                data = self.without_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                malformed = refusal("malformed_body", "This is not an HTTP/1.1 request. Check its headers and framing.")
                return self.refuse(error.__context__ if isinstance(error.__context__, Refusal) else malformed)
        return self.refuse(_headers_too_large()) if self.header_bytes > MAX_HEADER_BYTES else None

    def on_url(self, url: bytes) -> None:
        self.url += url
        self.in_headers = True

    def on_headers_complete(self) -> None:
        # The count includes any body that came in the same read.
        if self.header_bytes > MAX_HEADER_BYTES and len(self.head()) > MAX_HEADER_BYTES:
            raise _headers_too_large()
        self.upgrading = self.parser.should_upgrade()
        if not self.upgrading:
            self.header_bytes, self.in_headers = 0, False
            self.peer.awaited_since = None
            super().on_headers_complete()
            # Older versions of uvicorn look for `Connection: close` only in `send`.
            self.cycle.keep_alive &= self.parser.should_keep_alive()
        elif self.parser.get_method() == b"CONNECT":
            raise refusal("method_not_allowed", "This service is not a proxy.")

    def on_body(self, body: bytes) -> None:
        # What lies between the pieces of a body, such as trailers, counts as headers.
        self.header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.upgrading:
            super().on_message_complete()
            # Only a connection that is being read shows that its client has left.
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.flow.resume_reading()

    def answer_at_once(self, scope: object, headers: Headers, body: bytes) -> bool:
        """Send a whole 200, unless this request needs more care. uvicorn's `send` is slow in checking each header."""
        cycle = self.cycle
        if cycle.scope is not scope or not cycle.keep_alive or self.flow.write_paused or self.transport.is_closing():
            return False
        lines = b"\r\n".join(map(b": ".join, cycle.default_headers + headers))
        self.transport.write(b"%s%s\r\n\r\n%s" % (STATUS_LINE[200], lines, body))
        cycle.response_started = cycle.response_complete = True
        self.on_response_complete()
        return True

    def resume_writing(self) -> None:
        self.drained_at = monotonic()
        super().resume_writing()

    def without_upgrade(self) -> bytes:
        """The request again, for a new parser: httptools skips the body of one that offers another protocol.

        Java's HttpClient and `curl --http2` offer HTTP/2 on a plain connection, and go on in HTTP/1.1 if it is ignored.
        """
        self.headers = [header for header in self.headers if header[0] != b"upgrade"]
        head, self.parser = self.head(), httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return head

    def head(self) -> bytes:
        first = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        return b"\r\n".join([first, *map(b": ".join, self.headers), b"", b""])

    def is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def end_if_stalled(self) -> None:
        now = monotonic()
        self.watchdog = self.loop.call_later(self.stall_seconds / 8, self.end_if_stalled)
        if not self.transport.get_write_buffer_size():
            self.drained_at = now
        if now - self.drained_at > self.stall_seconds:
            # `close` would wait for the client to read.
            self.transport.abort()
        elif now - (self.peer.awaited_since or now) > self.stall_seconds:
            reason = f"The request stalled for {self.stall_seconds:g} s. Send it again."
            self.refuse(refusal("upload_timeout", reason) if self.in_headers or not self.is_idle() else None)

    def refuse(self, refused: Refusal | None) -> None:
        """Close the connection, after answering with a problem unless another answer has begun."""
        answering = self.cycle is not None and self.cycle.response_started and not self.cycle.response_complete
        if refused and not (answering or self.transport.is_closing()):
            self.peer.refusal, body = refused, problems.encode(problems.document_of(refused))
            headers = b"content-type: %s\r\ncontent-length: %d\r\nconnection: close" % (problems.MEDIA_TYPE, len(body))
            self.transport.write(STATUS_LINE[problems.status_of(refused)] + headers + b"\r\n\r\n" + body)
        self.transport.close()


def _headers_too_large() -> Refusal:
    return refusal("headers_too_large", f"The URL and headers may have {MAX_HEADER_BYTES:,} bytes. Send fewer.")
