"""Prometheus metrics. Every label comes from a fixed set, never from the request."""

import os

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

# The library keeps its values in files there when this is set, so that any worker can report for all.
SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0)


class Metrics:
    def __init__(self) -> None:
        own = CollectorRegistry()
        labels = ("route", "engine", "status")
        self._requests = Counter("gaussnode_requests", "Requests answered.", labels, registry=own)
        self._seconds = Histogram(
            "gaussnode_request_duration_seconds", "Time to answer.", labels, buckets=_BUCKETS, registry=own
        )
        self._series: dict[tuple[str, str, int], tuple[Counter, Histogram]] = {}
        if SHARED_FOLDER_VARIABLE in os.environ:
            self._registry = CollectorRegistry()
            MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]
        else:
            self._registry = own
            ProcessCollector(registry=own)

    def record(self, route: str, engine: str, status: int, seconds: float) -> None:
        key = (route, engine, status)
        if key not in self._series:
            self._series[key] = (self._requests.labels(*key), self._seconds.labels(*key))
        requests, durations = self._series[key]
        requests.inc()
        durations.observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)
