"""Prometheus metrics. Every label value comes from a fixed list, never from a request."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_TICK_ERRORS_S = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 1)
_DELAYS_S = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.requests = self._counter("requests", "Requests by outcome.", "route", "outcome")
        self.alerts = self._counter(
            "alerts",
            "Alerts of a draft-oracle attack, an API key that several users share, or too many "
            "links.",
            "kind",
        )
        self.sent_bytes = self._counter(
            "sent_bytes", "Bytes sent in shaped responses and links, padding included."
        )
        self.behind = self._counter(
            "behind_ticks",
            "Ticks at which a stream's buffer was full, so the upstream was not read.",
        )
        self.streams = Gauge(
            "sidelight_proxy_streams",
            "Requests in progress.",
            registry=self.registry,
            multiprocess_mode="livesum",
        )
        self.links = Gauge(
            "sidelight_proxy_links",
            "Links that are open.",
            registry=self.registry,
            multiprocess_mode="livesum",
        )
        self.tick_error = Histogram(
            "sidelight_proxy_tick_error_seconds",
            "How late the last frame of each batch was written, compared with its scheduled time.",
            buckets=_TICK_ERRORS_S,
            registry=self.registry,
        )
        delays = Histogram(
            "sidelight_proxy_shaping_delay_seconds",
            "The delay that shaping added to a response's first output and to its end, rounded "
            "to whole ticks.",
            ["stage"],
            buckets=_DELAYS_S,
            registry=self.registry,
        )
        self.start_delay, self.end_delay = delays.labels("start"), delays.labels("end")
        for kind in ("acceptance", "sweep", "shared_key", "link_overload"):
            self.alerts.labels(kind)  # so that the first alert is an increase from zero

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"sidelight_proxy_{name}", meaning, labels, registry=self.registry)
