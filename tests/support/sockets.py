"""Requests written by hand, for what an HTTP library will not do."""

import http.client
import json
import socket
from contextlib import contextmanager


@contextmanager
def begun(server, path, headers, body=b""):
    """A connection on which a POST has been started."""
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", *(f"{name}: {value}" for name, value in headers.items())]
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall("\r\n".join([*lines, "", ""]).encode() + body)
        yield connection


def answer_on(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.headers, json.loads(response.read())
