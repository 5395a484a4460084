"""Prometheus metrics. All but those of requests are read from the master's status when scraped."""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import accumulate
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest, metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from starlette.requests import Request
from starlette.responses import Response

from cake.api.records import Record
from cake.master.cluster import Cluster

Status = dict[str, Any]

# Each metric's name, where a status holds its value, and its help. A counter's name ends in _total.
_MODEL = (
    ("model_ready", "ready", "1 if the model can answer"),
    ("requests_running", "running", "Requests being computed"),
    ("requests_waiting", "waiting", "Requests in the queue"),
    ("kv_tokens", "kv_tokens", "The size of the KV pool"),
    ("kv_tokens_used", "kv_tokens_used", "The part of the KV pool that requests hold"),
    ("prompt_tokens_total", "totals.prompt_tokens", "Prompt tokens, the cached ones included"),
    ("cached_tokens_total", "totals.cached_tokens", "Prompt tokens found in the prefix cache"),
    ("generated_tokens_total", "totals.generated_tokens", "Tokens of answers"),
    ("drafted_tokens_total", "totals.drafted_tokens", "Tokens that drafts guessed"),
    ("accepted_tokens_total", "totals.accepted_tokens", "Guessed tokens that were right"),
    ("prefix_hit_ratio", "prefix_hits", "Cached over prompt tokens, since the model was loaded"),
    ("draft_hit_ratio", "draft_hits", "Accepted over drafted tokens, since the model was loaded"),
    ("preemptions_total", "totals.preemptions", "Requests put back in the queue for lack of KV"),
    ("replans_total", "totals.replans", "Pipelines after the first"),
)
_STAGE = (
    ("stage_steps_total", "steps", "Steps that the stage computed"),
    ("stage_busy_seconds_total", "busy_seconds", "Time that the stage spent computing"),
    ("stage_step_seconds", "step_seconds", "The stage's recent time for one step"),
    ("stage_link_seconds", "link_seconds", "The recent time from this stage to the next"),
    ("stage_sent_bytes_total", "bytes_sent", "Activations that the stage passed on"),
    ("stage_weight_bytes", "memory.weights", "Memory planned for the stage's weights"),
    ("stage_kv_bytes", "memory.kv", "Memory planned for the stage's KV"),
)
_NODE = (
    ("node_up", "up", "1 if the node can take layers"),
    ("node_weight_received_bytes_total", "weight_bytes_received", "Weights sent to the worker"),
    ("node_round_trip_seconds", "round_trip", "From the master to the node and back"),
)
_DEVICE = (
    ("device_memory_bytes", "total", "The device's memory"),
    ("device_memory_free_bytes", "pool_free", "The device's memory that nothing uses"),
    ("device_memory_held_bytes", "held", "The device's memory that stages hold"),
    ("device_load_ratio", "load", "How busy the device is"),
    ("device_temperature_celsius", "temperature", "The device's temperature"),
)
WAITS = {
    "first_token": ("time_to_first_token_seconds", "From joining the queue to the first token"),
    "between_tokens": ("time_between_tokens_seconds", "From one token of an answer to the next"),
}
_DURATIONS = 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600


class Metrics:
    def __init__(self, cluster: Cluster, status: Callable[[], Status]) -> None:
        self._cluster, self._status, self._registry = cluster, status, CollectorRegistry()
        self._requests = metrics.Counter(
            "cake_requests",
            "Requests that have ended. Status 499 is a client that hung up",
            ("model", "route", "status", "source"),
            registry=self._registry,
        )
        self._durations = metrics.Histogram(
            "cake_request_seconds",
            "From a request's arrival to its end",
            ("model", "source"),
            buckets=_DURATIONS,
            registry=self._registry,
        )
        self._registry.register(self)

    def observe(self, record: Record) -> None:
        source = "job" if record.background else "client"
        self._requests.labels(record.model, record.route, record.status, source).inc()
        self._durations.labels(record.model, source).observe(record.seconds)

    async def scrape(self, request: Request) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        models, nodes = status["models"], status["nodes"]
        yield from _families(_MODEL, "model", {(m["id"],): m | _derived(m) for m in models})
        stages = {
            (model["id"], str(index), stage["node"], stage["device"]): stage
            for model in models
            for index, stage in enumerate(model["stages"])
        }
        yield from _families(_STAGE, "model stage node device", stages)
        by_name = {(node["name"],): node | {"up": node["state"] == "up"} for node in nodes}
        yield from _families(_NODE, "node", by_name)
        heard = [node for node in nodes if node["state"] != "down"]  # the rest's figures are stale
        devices = {(n["name"], d["id"], d["name"]): d for n in heard for d in n["devices"]}
        yield from _families(_DEVICE, "node device name", devices)
        yield from map(self._wait, WAITS)

    def _wait(self, wait: str) -> Metric:
        name, text = WAITS[wait]
        family = HistogramMetricFamily(f"cake_{name}", text, labels=["model"])
        for model in self._cluster.models():
            times = getattr(model.engine, wait)
            bounds = [*map(str, times.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(times.counts), strict=True))
            family.add_metric([model.id], buckets, times.sum)
        return family


def _derived(model: Status) -> Status:
    totals = model["totals"]
    return {
        "ready": model["state"] in ("ready", "moving"),
        "prefix_hits": _ratio(totals["cached_tokens"], totals["prompt_tokens"]),
        "draft_hits": _ratio(totals["accepted_tokens"], totals["drafted_tokens"]),
    }


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _families(
    table: tuple[tuple[str, str, str], ...], labels: str, subjects: dict[Any, Status]
) -> Iterator[Metric]:
    """`subjects` are by their labels' values. A value that is not known is left out."""
    for name, path, text in table:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"cake_{name}", text, labels=labels.split())
        for values, subject in subjects.items():
            value: Any = reduce(lambda part, key: part[key], path.split("."), subject)
            if value is not None:
                family.add_metric(values, value)
        yield family
