"""What a client can do to a connection: upgrades, odd framing, endless headers, and stalling."""

import http.server
import json
import socket
import threading
import time
from contextlib import suppress

import httpx
import pytest

from gaussnode.client import Client
from gaussnode.loopback import is_loopback
from tests.support.server import eventually, logged, serving
from tests.support.sockets import answer_on, begun, connected, head

ROUTE = "/v1/gaussian/kl"
BODY = b'{"p": {"mean": [1], "variance": [1]}, "q": {"mean": [0], "variance": [1]}}'
SIZED = {"content-length": len(BODY)}
H2C = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABkAAQAAP__"}
DRAWS = json.dumps({"gaussian": {"mean": [0], "variance": [1]}, "count": 2_000_000}).encode()


@pytest.fixture(scope="module")
def server():
    with serving(stall_seconds=0.6) as started:
        yield started


def until_closed(connection):
    pieces = []
    with suppress(ConnectionResetError):
        while piece := connection.recv(2**20):
            pieces.append(piece)
    return b"".join(pieces)


@pytest.mark.parametrize("offer", [H2C, {"Connection": "upgrade", "Upgrade": "websocket"}])
@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("split", [0, 20, -len(BODY), -9])
def test_an_offer_to_upgrade_is_ignored(server, offer, chunked, split):
    framing, body = (
        ({"transfer-encoding": "chunked"}, b"%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY)) if chunked else (SIZED, BODY)
    )
    request = head(ROUTE, offer | framing) + body
    with connected(server) as connection:
        for _ in range(2):
            connection.sendall(request[:split])
            time.sleep(0.01)
            connection.sendall(request[split:])
            assert answer_on(connection)[2] == {"kl": 0.5}


def test_pipelined_requests_are_all_answered(server):
    with connected(server) as connection:
        many = (head(ROUTE, H2C | SIZED) + BODY) * 1500 + head(ROUTE, SIZED | {"connection": "close"}) + BODY
        threading.Thread(target=connection.sendall, args=[many]).start()
        assert until_closed(connection).count(b'{"kl":0.5}') == 1501


def test_a_length_may_have_any_number_of_leading_zeros(server):
    with begun(server, ROUTE, {"content-length": "0" * 9000 + str(len(BODY))}, BODY) as connection:
        assert answer_on(connection)[2] == {"kl": 0.5}


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [(ROUTE, {"content-length": 10**12}, 413), (ROUTE, {"content-type": "text/csv"}, 415), ("/absent", {}, 404)],
)
def test_a_refusal_before_100_continue_closes_the_connection(server, path, headers, status):
    with begun(server, path, SIZED | {"expect": "100-continue"} | headers) as connection:
        got, answered, _ = answer_on(connection)
        assert (got, answered["connection"], until_closed(connection)) == (status, "close", b"")


def test_a_connection_outlives_100_continue(server):
    with begun(server, ROUTE, SIZED | {"expect": "100-continue"}) as connection:
        assert connection.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(BODY)
        assert answer_on(connection)[2] == {"kl": 0.5}
        connection.sendall(head(ROUTE, SIZED) + BODY)
        assert answer_on(connection)[2] == {"kl": 0.5}


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (head(ROUTE, SIZED | {"cookie": "a" * 70_000}) + BODY, "headers_too_large"),
        (head(ROUTE, {f"h{index}": 1 for index in range(9000)})[:-2], "headers_too_large"),
        (b"GET /" + b"a" * 70_000, "headers_too_large"),
        (head(ROUTE, SIZED)[:-2], "upload_timeout"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "malformed_body"),
        (b"\x16\x03\x01", "malformed_body"),
        (head("localhost:80", {}, "CONNECT"), "method_not_allowed"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_headers_get_a_problem_and_the_connection_ends(server, sent, code):
    with connected(server) as connection:
        connection.sendall(sent)
        assert (answer_on(connection)[2]["code"], until_closed(connection)) == (code, b"")


def test_endless_trailers_are_cut_off(server):
    with (
        begun(server, ROUTE, {"transfer-encoding": "chunked"}, b"1\r\n{\r\n0\r\n") as connection,
        pytest.raises(ConnectionError),
    ):
        connection.sendall(b"a: b\r\n" * 20_000_000)
    assert httpx.post(server.url + ROUTE, content=BODY).is_success


@pytest.mark.parametrize("first", [b"", head(ROUTE, SIZED) + BODY, head("/absent", {"content-length": 10**6})])
def test_a_connection_that_sends_no_request_is_closed(server, first):
    def drip():
        for _ in range(200):
            time.sleep(0.05)
            connection.sendall(b"\r\n")

    with connected(server) as connection:
        connection.sendall(first)
        with pytest.raises(ConnectionError):
            drip()
    with connected(server) as silent:
        assert until_closed(silent) == b""


def test_an_idle_connection_is_kept(server):
    with connected(server) as connection:
        for pause in (1, 0):
            connection.sendall(head(ROUTE, SIZED) + BODY)
            assert answer_on(connection)[0] == 200
            time.sleep(pause)


@pytest.mark.parametrize("how", ["stalls", "leaves"])
@pytest.mark.parametrize("after", ["keep-alive", "close"])
def test_a_download_that_is_given_up_is_closed_and_logged(server, how, after):
    headers = {"content-length": len(DRAWS), "x-request-id": f"{how}-{after}", "connection": after}
    with begun(server, "/v1/gaussian/sample", headers, DRAWS) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        if how == "leaves":
            connection.close()
        assert eventually(lambda: logged(server, headers["x-request-id"]))[0]["status"] == 499
        assert how == "leaves" or len(until_closed(connection)) < 30_000_000


def test_the_client_uses_a_proxy_only_for_another_machine(server, monkeypatch):
    seen = []

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.path)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n{}")

    with http.server.HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_port}")
        monkeypatch.setenv("no_proxy", "")
        try:
            for url in (server.url, f"http://localhost:{server.port}", "http://service.invalid"):
                with Client(url, "secret") as client:
                    client.info()
        finally:
            proxy.shutdown()
    assert seen == ["http://service.invalid/v1/info"]


def test_what_counts_as_loopback():
    assert all(map(is_loopback, ["LocalHost.", "a.localhost", "127.9.9.9", "127.1", "::1", "::ffff:127.0.0.1"]))
    assert not any(
        map(is_loopback, ["", "0.0.0.0", "::", "192.0.2.1", "localhost.example", socket.gethostname() + "-"])
    )
