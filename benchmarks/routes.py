"""Every route through each interface, beside the best peer in process."""

import re
import statistics
from functools import reduce

import numpy as np

from benchmarks.servers import JSON, PACKED, body_of, poster
from benchmarks.timing import heading, milliseconds, repeated, require_same, row, verdict
from gaussnode.client import Client

# With N·D² under this, the time of a call is all overhead.
BULK = 20_000


def machine_rates():
    """Bytes moved and floating-point operations, each in a millisecond."""
    source, target, matrix = np.ones(2**24), np.ones(2**24), np.ones((1200, 1200))
    return 2 * source.nbytes / milliseconds(lambda: np.copyto(target, source)), 2 * 1200**3 / milliseconds(
        lambda: matrix @ source[: 1200**2].reshape(1200, 1200)
    )


def _measure(server, client, case, rates):
    result = client.post(case.route, **case.request)
    peers = {}
    for name, peer in case.peers.items():
        if case.answer:
            require_same(reduce(dict.get, case.answer.split("/"), result), peer(), f"{case.route} by {name}")
        peers[name] = milliseconds(peer)
    calls = {}
    for media_type in (JSON, PACKED):
        body = body_of(case.request, media_type)
        with poster(server, f"/v1/{case.route}?engine=cpu", body, media_type) as post:
            calls[media_type] = repeated(lambda: post()[:2], 0.25, 3 if media_type == JSON else 7)
            moved = len(body) + len(post()[2])
    whole, compute = (statistics.median(each) for each in zip(*calls[PACKED], strict=True))
    through_client = milliseconds(lambda: client.post(case.route, **case.request))
    best = min(peers, key=peers.get)
    times = (statistics.median(each[0] for each in calls[JSON]), whole, through_client, compute)
    floor = max(moved / rates[0], case.flops / rates[1])
    return times, best, peers[best], peers[best] / (whole if case.whole_call else compute), floor


def _empty_call(empty, case):
    with poster(empty, "/empty", body_of(case.request, PACKED), PACKED) as post:
        return statistics.median(each[0] for each in repeated(post, 0.1))


def table(groups, server, empty, pattern):
    rates, plan = machine_rates(), [each for group in groups for each in group.plan()]
    print(f"\nOne core moves {rates[0] / 1e6:.0f} GB/s in a copy and multiplies at {rates[1] / 1e6:.0f} GFLOP/s.")
    columns = ("Route", "N × D", "JSON", "packed", "client", "compute", "best peer", "its time", "×")
    with Client(server.url) as client:
        for bulk in (True, False):
            title = "Every route in bulk (ms)" if bulk else "Every route on one item and on about a hundred (ms)"
            heading(title, *columns, *(("target", "floor") if bulk else ("empty route",)))
            for method, batch, size in plan:
                if (bool(batch) and batch[0] * size**2 > BULK) != bulk:
                    continue
                case = method(batch, size)
                if not re.search(pattern, case.route):
                    continue
                times, best, peer, ratio, floor = _measure(server, client, case, rates)
                named = f"{case.route} {case.label}".strip(), f"{batch[0] if batch else 1:,} × {size}"
                if bulk:
                    row(
                        *named,
                        *times,
                        best,
                        peer,
                        verdict(ratio, case.target),
                        f"{case.target:g}" if case.target else "–",
                        floor,
                    )
                else:
                    row(*named, *times, best, peer, verdict(ratio, case.target and 1), _empty_call(empty, case))
