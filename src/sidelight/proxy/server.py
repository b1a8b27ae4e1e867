"""Listens, starts the workers and serves their metrics."""

import gc
import logging
import os
import socket
import ssl
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import uvicorn
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.multiprocess import MultiProcessCollector, mark_process_dead
from starlette.applications import Starlette
from uvicorn.supervisors import Multiprocess

from sidelight.errors import SidelightError
from sidelight.proxy.app import create_app
from sidelight.proxy.http.connection import MAX_HEAD_BYTES, Connection
from sidelight.proxy.metrics import Metrics
from sidelight.proxy.settings import Settings

log = logging.getLogger("sidelight.proxy")

Address = tuple[str, int]

_SHARED_METRICS = "PROMETHEUS_MULTIPROC_DIR"
_BACKLOG = 4096
_KEEP_ALIVE_S = 75  # longer than a gateway keeps an idle connection, so that it closes first


@dataclass(frozen=True)
class Listener:
    address: Address
    metrics_address: Address | None
    workers: int
    tls_cert: Path | None
    tls_key: Path | None
    shutdown_s: int


class _DropCutResponses(logging.Filter):
    """Leaving a response unfinished is how the proxy passes on a failure, not its own fault."""

    def filter(self, record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("ASGI callable returned without")


_LOGGING: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "filters": {"cut": {"()": _DropCutResponses}},
    "formatters": {"line": {"format": "%(asctime)s %(levelname)s %(message)s"}},
    "handlers": {
        "stderr": {"class": "logging.StreamHandler", "formatter": "line", "filters": ["cut"]}
    },
    "loggers": {
        "sidelight.proxy": {"handlers": ["stderr"], "level": "INFO"},
        "uvicorn": {"handlers": ["stderr"], "level": "WARNING"},
    },
}


def serve(settings: Settings, listener: Listener) -> None:
    """Runs until SIGINT or SIGTERM, then lets the answers in progress finish."""
    _check_certificates(settings, listener)
    metrics = Metrics() if listener.workers == 1 else None
    config = uvicorn.Config(
        partial(_worker_app, settings, metrics),
        factory=True,
        workers=listener.workers,
        http=Connection,
        h11_max_incomplete_event_size=MAX_HEAD_BYTES,
        timeout_keep_alive=min(int(settings.idle_timeout_s), _KEEP_ALIVE_S),
        ws="none",
        lifespan="on",
        backlog=_BACKLOG,
        log_config=_LOGGING,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ssl_certfile=listener.tls_cert,
        ssl_keyfile=listener.tls_key,
        timeout_graceful_shutdown=listener.shutdown_s,
    )
    _allow_sockets(2 * settings.max_streams)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        sock = stack.enter_context(_bind(listener.address, settings.idle_timeout_s))
        if listener.metrics_address:
            _serve_metrics(listener.metrics_address, metrics.registry if metrics else _pool(stack))
        _announce(settings, _url("https" if listener.tls_cert else "http", sock.getsockname()))
        if metrics:
            uvicorn.Server(config).run([sock])
        else:
            Multiprocess(config, sockets=[sock]).run()


def _worker_app(settings: Settings, metrics: Metrics | None) -> Starlette:
    if metrics is None and (folder := os.environ.get(_SHARED_METRICS)):
        _forget_dead_workers(Path(folder))
    app = create_app(settings, metrics or Metrics())
    # A full collection stops every stream's clock for as long as it takes.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
    return app


def _forget_dead_workers(folder: Path) -> None:
    for path in folder.glob("gauge_livesum_*.db"):
        pid = int(path.stem.rpartition("_")[2])
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            with suppress(FileNotFoundError):
                mark_process_dead(pid, str(folder))  # type: ignore[no-untyped-call]


def _pool(stack: ExitStack) -> CollectorRegistry:
    """One registry over the files that the workers, once started, keep their metrics in."""
    os.environ[_SHARED_METRICS] = stack.enter_context(TemporaryDirectory(prefix="sidelight-"))
    registry = CollectorRegistry()
    MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return registry


def _serve_metrics(address: Address, registry: CollectorRegistry) -> None:
    try:
        server, _ = start_http_server(address[1], address[0], registry)
    except OSError as error:
        raise _cannot_listen("--metrics-listen", address, error) from error
    log.info("metrics on %s/metrics", _url("http", server.socket.getsockname()))


def _bind(address: Address, stall_s: float) -> socket.socket:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    try:
        sock = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise _cannot_listen("--listen", address, error) from error
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # drops a client that has stopped reading
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(stall_s * 1000))
    return sock


def _cannot_listen(option: str, address: Address, error: OSError) -> SidelightError:
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
    return SidelightError(f"{option} {address[0]}:{address[1]}: {cause}; choose another address")


def _check_certificates(settings: Settings, listener: Listener) -> None:
    if listener.tls_key and not listener.tls_cert:
        raise SidelightError("--tls-key needs --tls-cert")
    try:
        if listener.tls_cert:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(listener.tls_cert, listener.tls_key, password="")
    except OSError as error:
        message = "--tls-cert and --tls-key are not a PEM certificate and its unencrypted key"
        raise SidelightError(f"{message} ({error.strerror})") from error
    try:
        if settings.upstream_ca:
            ssl.create_default_context(cafile=settings.upstream_ca)
    except OSError as error:
        message = f"--upstream-ca {settings.upstream_ca} is not a file of PEM certificates"
        raise SidelightError(f"{message} ({error.strerror})") from error


def _allow_sockets(needed: int) -> None:
    if os.name != "posix":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = needed + _BACKLOG
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if allowed > soft != resource.RLIM_INFINITY:
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    if allowed < needed:
        log.warning("only %d files may be open, but --max-streams needs %d", allowed, needed)


def _announce(settings: Settings, url: str) -> None:
    if profile := settings.profile:
        shown = profile.stream_bits(settings.timeout_s)
        message = "frames of %d bytes every %g ms; a stream's buckets show at most %.1f bits"
        log.info(message, profile.frame_bytes, profile.tick_ms, shown)
    else:
        log.warning("shaping is off: sizes and times show as the upstream made them")
    for pattern in settings.open_routes:
        log.warning("%s is open, and can go round the defence", pattern)
    log.info("listening on %s", url)


def _url(scheme: str, address: Address) -> str:
    host = f"[{address[0]}]" if ":" in address[0] else address[0]
    return f"{scheme}://{host}:{address[1]}"
