"""Prometheus metrics. No label's value comes from a request."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.033, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "radedge_requests", "Requests, by HTTP status.", ["route", "code"], registry=registry
        )
        self.seconds = Histogram(
            "radedge_request_seconds",
            "From a request's headers to its answer, with the upload and the wait.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.inputs = Counter(
            "radedge_inputs",
            "Files, volumes and raw frames, by status.",
            ["model", "status"],
            registry=registry,
        )
        self.batches = Histogram(
            "radedge_batch_size",
            "Requests that ran together.",
            ["model"],
            buckets=_BATCHES,
            registry=registry,
        )
        self.under_way = Gauge(
            "radedge_requests_under_way",
            "Requests that are uploading, waiting or running.",
            ["queue"],
            registry=registry,
        )
        self.losses = Counter(
            "radedge_worker_losses",
            "Workers that crashed, hung or were killed.",
            ["model"],
            registry=registry,
        )
        self.reloads = Counter(
            "radedge_reloads", "Requests to take up a bundle.", ["model", "outcome"], registry=registry
        )
        self.ready = Gauge("radedge_model_ready", "1 if the model can answer.", ["model"], registry=registry)
        self.model = Info("radedge_model", "What is being served.", ["model"], registry=registry)

    def count_request(self, route: str, code: int, seconds: float) -> None:
        self.requests.labels(route, code).inc()
        self.seconds.labels(route).observe(seconds)
