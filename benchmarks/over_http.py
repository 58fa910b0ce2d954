"""Log-density over HTTP beside the two HTTP peers, and what threads and memory come to."""

import os
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from selectors import EVENT_READ, DefaultSelector

import numpy as np
import orjson

from benchmarks import servers
from benchmarks.servers import CORES, JSON, PACKED, body_of, poster
from benchmarks.timing import elapsed, heading, repeated, require_same, row, verdict

ROUTE = "/v1/gaussian/log-density"
INFER = "/v2/models/density/infer"


def _request(cases, count, size):
    mean, covariance = cases.gaussians((), size)
    return {"x": cases.normal(count, size), "gaussian": {"mean": mean, "covariance": covariance}}


def _for_mlserver(request):
    arrays = {"x": request["x"], **request["gaussian"]}
    inputs = [
        {"name": name, "shape": each.shape, "datatype": "FP64", "data": each.ravel()} for name, each in arrays.items()
    ]
    return body_of({"inputs": inputs}, JSON)


def _sides(ours, fastapi, mlserver, request):
    """What to post to each side, once their answers have been seen to agree."""
    text, packed = body_of(request, JSON), body_of(request, PACKED)
    sides = {
        "FastAPI": (fastapi, "/log-density", text),
        "MLServer": (mlserver, INFER, _for_mlserver(request)),
        "JSON": (ours, ROUTE, text),
        "packed": (ours, ROUTE, packed, PACKED),
        "JSON floor": (fastapi, "/empty", text),
        "packed floor": (fastapi, "/empty", packed, PACKED),
    }
    answers = {}
    for name in ("FastAPI", "MLServer", "JSON"):
        with poster(*sides[name]) as post:
            answers[name] = orjson.loads(post()[2])
    require_same(answers["JSON"]["log_density"], answers["FastAPI"]["log_density"], "FastAPI")
    require_same(answers["JSON"]["log_density"], answers["MLServer"]["outputs"][0]["data"], "MLServer")
    return sides


def bulk(cases, *started):
    columns = ("FastAPI", "MLServer", "JSON", "×", "packed", "×", "floor: JSON", "packed")
    heading("Bulk log-density over HTTP (ms)", "N × D", *columns)
    sizes = [cases.between(*span) for span in ((1, 1), (2, 4), (5, 7), (24, 32), (90, 150))]
    for count, size in [(100_000, 16), *((cases.between(1_200_000, 2_000_000) // size, size) for size in sizes)]:
        times = {}
        for name, side in _sides(*started, _request(cases, count, size)).items():
            with poster(*side) as post:
                times[name] = statistics.median(each[0] for each in repeated(post, 1.0))
        peers, floors = (times["FastAPI"], times["MLServer"]), (times["JSON floor"], times["packed floor"])
        text, packed = (
            (times[name], verdict(min(peers) / times[name], target)) for name, target in (("JSON", 4), ("packed", 20))
        )
        row(f"{count:,} × {size}", *peers, *text, *packed, *floors)


def requests_a_second(server, path, body, media_type=JSON, seconds=0.2):
    """Eight connections on loopback, each with one request in flight, for a fixed time."""
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {media_type}\r\nAccept: {media_type}\r\n"
    message, answered = (
        f"{head}Authorization: Bearer {servers.KEY}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body,
        0,
    )
    with DefaultSelector() as selector:
        for _ in range(8):
            connection = socket.create_connection(("127.0.0.1", server.port))
            selector.register(connection, EVENT_READ, bytearray())
            connection.sendall(message)
        started = time.perf_counter()
        while selector.get_map():
            for (connection, _, _, received), _ in selector.select():
                received += connection.recv(2**16)
                header, complete, rest = received.partition(b"\r\n\r\n")
                if complete and len(rest) == int(header.partition(b"content-length: ")[2].split(b"\r")[0]):
                    assert header.startswith(b"HTTP/1.1 200"), received
                    answered += 1
                    received.clear()
                    if time.perf_counter() - started < seconds:
                        connection.sendall(message)
                    else:
                        selector.unregister(connection).fileobj.close()
    return answered / (time.perf_counter() - started)


def _median_rates(sides, rounds=11):
    """The sides take turns, so that a busy spell on the machine falls on all alike."""
    rates = [[requests_a_second(*side) for side in sides.values()] for _ in range(rounds)]
    return dict(zip(sides, np.median(rates, axis=0).tolist(), strict=True))


def small(cases, *started):
    heading("Small log-density requests a second", "N × D", "FastAPI", "MLServer", "JSON", "×", "packed", "floor")
    sizes = [(1, cases.between(*span)) for span in ((1, 2), (3, 5), (6, 11), (12, 24), (40, 100))]
    for count, size in [*sizes, *((*cases.about(100), cases.between(*span)) for span in ((2, 4), (12, 20)))]:
        rates = _median_rates(_sides(*started, _request(cases, count, size)))
        peers = rates["FastAPI"], rates["MLServer"]
        ratio = verdict(rates["JSON"] / max(peers), 1.6)
        row(f"{count} × {size}", *peers, rates["JSON"], ratio, rates["packed"], rates["JSON floor"])


def overhead(cases):
    """The service with everything on, against the same with no metrics, log or key."""
    body = body_of(_request(cases, 1, 4), JSON)
    with servers.gaussnode(api_keys=servers.KEY) as full, servers.bare_gaussnode() as bare:
        rates = _median_rates({"full": (full, ROUTE, body), "bare": (bare, ROUTE, body)}, rounds=31)
    heading("What keys, logs and metrics cost", "requests a second without", "with", "cost", "target")
    row(rates["bare"], rates["full"], f"{1 - rates['full'] / rates['bare']:.1%}", "10%")


def _speedup_with_no_gil():
    """What the machine itself gives a second thread, on long matrix products that share nothing."""
    matrix = np.ones((600, 600))

    def products(core):
        os.sched_setaffinity(0, {core})
        for _ in range(4):
            matrix @ matrix

    with ThreadPoolExecutor(2) as pool:
        one, two = (elapsed(lambda cores=cores: list(pool.map(products, cores))) for cores in ([CORES[0]], CORES[:2]))
    return 2 * one / two


def threads(cases):
    heading("Two threads against one (compute, ms)", "Work", "1 thread", "2 threads", "×", "ceiling")
    if len(CORES) < 2:
        return
    work = [
        (cases.log_density, 1_000_000, 3),
        (cases.log_density, 20_000, 300),
        (cases.all_pairs, 100_000, 24),
        (cases.moments, 6000, 24),
        (cases.observe, 50_000, 5),
        (cases.fit, 100_000, 24),
        (cases.regression_fit, 200_000, 5),
        (cases.update_log_precision, 1_500_000, 1),
        (cases.mixture_fit, 100_000, 16),
    ]
    with servers.gaussnode(CORES, threads=1) as one, servers.gaussnode(CORES, threads=2) as two:
        for method, count, size in work:
            case = method((count,), size)
            call = (f"/v1/{case.route}", body_of(case.request, PACKED), PACKED)
            with poster(one, *call) as alone, poster(two, *call) as shared:
                rounds = repeated(lambda: (alone()[1], shared()[1], _speedup_with_no_gil()), 4)
            single, double, ceiling = np.median(rounds, axis=0).tolist()
            name = f"{case.route} {case.label}".strip() + f", {count:,} × {size}"
            row(name, single, double, verdict(single / double, 1), ceiling)


def memory(cases):
    heading(
        "Peak memory of a bulk request (MB)", "Route", "Encoding", "body + result", "peak over idle", "×", "at most"
    )
    for case in (cases.log_density((500_000,), 16), cases.moments((300_000,), 4)):
        for name, media_type, most in (("packed", PACKED, 3), ("JSON", JSON, 5)):
            body = body_of(case.request, media_type)
            with servers.gaussnode() as server, poster(server, f"/v1/{case.route}", body, media_type) as post:
                idle = _kilobytes(server, "VmRSS")
                moved, peak = (len(body) + len(post()[2])) / 1e6, (_kilobytes(server, "VmHWM") - idle) * 1024 / 1e6
            row(case.route, name, moved, peak, f"{peak / moved:.1f}" + " (missed)" * (peak > most * moved), most)


def _kilobytes(server, field):
    return int(Path(f"/proc/{server.process.pid}/status").read_text().partition(field + ":")[2].split()[0])
