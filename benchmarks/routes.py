"""Every route through each interface, beside the libraries' own calls in process."""

import re
import statistics
from collections import defaultdict
from functools import reduce
from typing import NamedTuple

from benchmarks.servers import JSON, PACKED, body_of, poster
from benchmarks.timing import figure, heading, milliseconds, repeated, require_same, row, verdict
from gaussnode.client import Client

# With N·D² under this, the time of a call is all overhead.
BULK = 20_000
# From this dimension both sides spend their time in LAPACK, and the target is to be no slower.
HUGE = 800
# Peers that are no library's call, but its formula written out with no checks.
FORMULAS = ("PyTorch", "JAX")
INTERFACES = ("JSON", "packed", "client")


class Timed(NamedTuple):
    calls: tuple[float, float, float]
    compute: float
    peers: dict[str, float]

    def best(self, formulas):
        """The name and time of the fastest formula, or else library call, or None."""
        own = [each for each in self.peers.items() if (each[0] in FORMULAS) == formulas]
        return min(own, key=lambda each: each[1], default=None)


def _measure(server, client, case, with_peers=True):
    result = client.post(case.route, **case.request)
    peers = {}
    for name, peer in case.peers.items() if with_peers else ():
        if case.answer:
            require_same(reduce(dict.get, case.answer.split("/"), result), peer(), f"{case.route} by {name}")
        peers[name] = milliseconds(peer)
    calls = {}
    for media_type in (JSON, PACKED):
        with poster(server, f"/v1/{case.route}?engine=cpu", body_of(case.request, media_type), media_type) as post:
            calls[media_type] = repeated(lambda: post()[:2], 0.2, 3 if media_type == JSON else 7)
    packed, compute = (statistics.median(each) for each in zip(*calls[PACKED], strict=True))
    through_client = milliseconds(lambda: client.post(case.route, **case.request), 0.2)
    return Timed((statistics.median(each[0] for each in calls[JSON]), packed, through_client), compute, peers)


def _named(case, batch, size):
    return f"{case.route} {case.label}".strip(), f"{batch[0] if batch else 1:,} × {size}"


def _span(values):
    return " to ".join(dict.fromkeys(map(figure, (min(values), max(values))))) if values else "–"


def _cases(plan, pattern):
    for method, batch, size in plan:
        if re.search(pattern, (case := method(batch, size)).route):
            yield case, batch, size


def _is_bulk(entry):
    return bool(entry[1]) and entry[1][0] * entry[2] ** 2 > BULK


def whole_calls(cases, server, pattern):
    heading("Whole calls against a library in process (ms)", "Route", "N × D", *INTERFACES, "peer", "its time", "×")
    with Client(server.url) as client:
        for case, batch, size in _cases(cases.whole_calls(), pattern):
            timed = _measure(server, client, case)
            name, peer = timed.best(formulas=False)
            row(*_named(case, batch, size), *timed.calls, name, peer, verdict(peer / timed.calls[1], case.target))


def bulk(plan, server, pattern):
    columns = ("compute", "library call", "its time", "×", "× formula")
    heading("Every route in bulk (ms)", "Route", "N × D", *INTERFACES, *columns)
    ratios = defaultdict(lambda: defaultdict(list))
    with Client(server.url) as client:
        for case, batch, size in _cases(filter(_is_bulk, plan), pattern):
            timed, cells = _measure(server, client, case), ["–"] * 4
            is_low_rank = "rank" in case.label
            is_huge, own = size >= HUGE and not is_low_rank, ratios[case.route + ", low rank" * is_low_rank]
            if library := timed.best(formulas=False):
                own[False, is_huge].append(library[1] / timed.compute)
                cells[:3] = *library, verdict(library[1] / timed.compute, case.target and (1 if is_huge else 2))
            if formula := timed.best(formulas=True):
                own[True, is_huge].append(formula[1] / timed.compute)
                cells[3] = formula[1] / timed.compute
            row(*_named(case, batch, size), *timed.calls, timed.compute, *cells)
    heading("Bulk compute, by route", "Route", "× library call", "at D ≈ 1,000", "× formula", "at D ≈ 1,000")
    for route, own in ratios.items():
        row(route, *(_span(own[formulas, is_huge]) for formulas in (False, True) for is_huge in (False, True)))


def small(plan, server, empty, pattern):
    heading("Every route on one item and on about a hundred (ms)", "Route", "N × D", *INTERFACES, "empty FastAPI route")
    with Client(server.url) as client:
        for case, batch, size in _cases((each for each in plan if not _is_bulk(each)), pattern):
            with poster(empty, "/empty", body_of(case.request, PACKED), PACKED) as post:
                floor = statistics.median(each[0] for each in repeated(post, 0.1))
            row(*_named(case, batch, size), *_measure(server, client, case, with_peers=False).calls, floor)
