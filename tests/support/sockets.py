"""Requests written by hand, for what an HTTP library will not do."""

import http.client
import json
import socket
from contextlib import contextmanager


@contextmanager
def connected(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        yield connection


def head(path, headers, method="POST"):
    lines = [f"{method} {path} HTTP/1.1", "Host: localhost", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


@contextmanager
def begun(server, path, headers, body=b""):
    """A connection on which a POST has been started."""
    with connected(server) as connection:
        connection.sendall(head(path, headers) + body)
        yield connection


def answer_on(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.headers, json.loads(response.read())
