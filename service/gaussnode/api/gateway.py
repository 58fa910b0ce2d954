"""What every request passes through: an id, the key check, routing, metrics and the access log."""

import asyncio
import hashlib
import hmac
import itertools
import re
import secrets
from time import perf_counter

from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from gaussnode.api.admission import Disconnected, LoopTurns, overloaded
from gaussnode.api.exchange import Exchange
from gaussnode.api.logs import AccessLog, internal_error
from gaussnode.api.metrics import Metrics
from gaussnode.api.pipeline import Endpoint, Service
from gaussnode.api.problems import status_of
from gaussnode.errors import Refusal, refusal
from gaussnode.operations.catalogue import OPERATIONS
from gaussnode.operations.file_table import FileTable

_SAFE_ID = re.compile(rb"[\w.:/=+-]{1,64}")
# The status that is recorded, by convention, when the client leaves before the answer.
CLIENT_LEFT = 499
_QUIET_ROUTES = ("/health/live", "/health/ready", "/metrics")


class Gateway:
    """The ASGI app. Operations are found by one lookup, and everything else is the FastAPI app's."""

    def __init__(self, service: Service, site: FastAPI, metrics: Metrics, access_log: AccessLog) -> None:
        self.service, self.site, self.metrics, self.access_log = service, site, metrics, access_log
        endpoints: list[Endpoint] = [*OPERATIONS.values(), FileTable()]
        self.operations = {f"/v1/{each.path}": each for each in endpoints}
        self.routes = {*self.operations, *(getattr(route, "path", "") for route in site.routes)}
        self.key_digests = [_digest(key.get_secret_value().encode()) for key in service.settings.api_keys]
        self.id_prefix, self.id_counter = secrets.token_hex(6).encode(), itertools.count(1)
        # Apart from the operations' turns, so that a health probe does not queue behind them.
        self.loop_turns = LoopTurns()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.site(scope, receive, send)
        started, settings = perf_counter(), self.service.settings
        exchange = Exchange(scope, receive, send, settings)
        given_id = exchange.headers.get(b"x-request-id")
        trusted = given_id and _SAFE_ID.fullmatch(given_id)
        exchange.id = trusted[0] if trusted else b"%s-%d" % (self.id_prefix, next(self.id_counter))
        try:
            await self.answer(exchange)
        except Disconnected:
            refused = exchange.peer.refusal
            exchange.status = status_of(refused) if refused else CLIENT_LEFT
            exchange.code = refused.code if refused else exchange.code
        seconds = perf_counter() - started
        route = scope["path"] if scope["path"] in self.routes else "other"
        self.metrics.record(route, exchange.engine, exchange.status, seconds)
        if settings.access_log and not (exchange.status == 200 and route in _QUIET_ROUTES):
            self.access_log.record(exchange.id, route, exchange.engine, exchange.status, exchange.code, seconds)
        return None

    async def answer(self, exchange: Exchange) -> None:
        scope = exchange.scope
        operation = self.operations.get(scope["path"])
        try:
            if self.key_digests and scope["path"].startswith("/v1"):
                self.require_key(exchange.headers.get(b"authorization", b""))
            if operation is None:
                await self.loop_turns.take()
                return await self.site(scope, exchange.receive, exchange.forward)
            if scope["method"] == "POST":
                return await self.service.serve(operation, exchange)
            refused = refusal("method_not_allowed", "This route takes POST.")
        except Refusal as error:
            # A fresh one: the traceback of this one holds the request's arrays.
            refused = Refusal(error.offenders)
        except Disconnected:
            raise
        except MemoryError:
            refused = overloaded()
        except asyncio.CancelledError:
            # The server cancels what is left at the end of the time for shutting down.
            refused, exchange.unread = refusal("overloaded", "This process is shutting down. Try again."), False
        except Exception as error:
            refused = internal_error(error, exchange.id)
        if exchange.streaming or not exchange.status:
            await self.loop_turns.take()
            allowed = [(b"allow", b"POST" if operation else b"GET")]
            await exchange.refuse(refused, allowed if refused.code == "method_not_allowed" else ())
        return None

    def require_key(self, authorization: bytes) -> None:
        scheme, _, key = authorization.partition(b" ")
        # Digests have one length, and every key is tried, so the time tells nothing of any of them.
        offered = _digest(key.strip())
        matches = [hmac.compare_digest(offered, digest) for digest in self.key_digests]
        if scheme.lower() != b"bearer" or not any(matches):
            raise refusal("unauthorized", "Send a valid key in the header `Authorization: Bearer <key>`.")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
