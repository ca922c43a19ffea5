"""The Prometheus metrics. No label or value exposes a request's content."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()  # its own, so that two apps can share a process
        self.routes: set[str] = set()
        ProcessCollector(registry=registry)
        self._requests = Counter("onnxpress_requests", "Requests answered", ["route", "status"], registry=registry)
        self._seconds = Histogram("onnxpress_request_seconds", "Time to answer", ["route"], registry=registry)
        self.in_hand = Gauge("onnxpress_requests_in_hand", "Requests that wait or run", registry=registry)
        self.tokens = Counter("onnxpress_input_tokens", "Tokens read", registry=registry)
        sizes = [2**power for power in range(9)]
        self.batches = Histogram("onnxpress_batch_inputs", "Inputs in one batch", buckets=sizes, registry=registry)

    def count(self, path: str, status: int, seconds: float) -> None:
        route = path if path in self.routes else "other"  # a client must not be able to make new series
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)
