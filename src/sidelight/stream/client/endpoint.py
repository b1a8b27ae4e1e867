"""A client for one OpenAI-compatible server that records what the server writes, and when."""

import json
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import httpx

from sidelight.engines import Engine
from sidelight.errors import SidelightError
from sidelight.protocols import APIS
from sidelight.protocols.api import Ask
from sidelight.stream.client.address import address_of
from sidelight.stream.client.budget import Budget, retry_after_s
from sidelight.stream.client.replies import CutShort, error_message, read_reply, writes
from sidelight.stream.client.transport import Exchange, Transport
from sidelight.stream.records import Reply
from sidelight.text import printable

Api = Literal["chat", "completions"]
Tenant = Literal["first", "other"]
T = TypeVar("T")

MAX_ATTEMPTS = 6
MAX_RETRY_AFTER_S = 60.0
MAX_PAGE_BYTES = 2**20
_BUSY = (408, 429, 500, 502, 503, 504, 529)


class Rejected(SidelightError):
    """The server answered with an error status."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, slots=True)
class Page:
    """The answer to a GET."""

    status: int
    text: str = ""

    def json(self) -> Any:
        """The parsed body of a successful answer, or None."""
        try:
            return json.loads(self.text) if self.status == 200 else None
        except (ValueError, RecursionError):
            return None


class Endpoint:
    """Sends one request at a time, within a budget, under either of two keys."""

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        api: Api = "chat",
        key: str | None = None,
        other_key: str | None = None,
        budget: Budget | None = None,
        timeout_s: float = 60.0,
        ca_file: Path | None = None,
        i_own_this: bool = False,
        transport: httpx.BaseTransport | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.address = address_of(url, i_own_this=i_own_this)
        self.model = model
        self.api = api
        self.budget = budget or Budget()
        self.engine: Engine | None = None
        """Set by `greet`, when the engine is recognised."""
        self.defaults: dict[str, Any] = {"stream_options": {"include_usage": True}}
        self.limit_field = "max_tokens"
        self.keys: dict[Tenant, str | None] = {"first": key, "other": other_key}
        self._transport = Transport(timeout_s, clock, ca_file, transport)
        self._reached = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._transport.close()

    @property
    def has_other_key(self) -> bool:
        return self.keys["other"] is not None

    def generate(
        self,
        prompt: str,
        *,
        max_tokens: int,
        temperature: float = 0.0,
        tenant: Tenant = "first",
        api: Api | None = None,
        stream: bool = True,
        extra: Mapping[str, Any] | None = None,
    ) -> Reply:
        """One answer. `extra` adds to, or replaces, the fields of the request."""
        wire = APIS[api or self.api]
        body: dict[str, Any] = {} if self.model is None else {"model": self.model}
        body |= wire.request(Ask(prompt, max_tokens))
        body[self.limit_field] = body.pop("max_tokens")
        body |= {"temperature": temperature, "stream": stream}
        body |= {**(self.defaults if stream else {}), **(extra or {})}
        content = json.dumps(body).encode()
        url = self.address.base + wire.path

        def read(exchange: Exchange) -> Reply:
            if exchange.response.status_code != 200:
                raise self._rejection(url, tenant, exchange)
            return read_reply(exchange, streamed=stream, max_tokens=max_tokens)

        reply, attempts = self._send(url, tenant, content, read, _BUSY)
        return replace(reply, request_bytes=len(content), attempts=attempts)

    def get(self, route: str, tenant: Tenant = "first") -> Page:
        """A route under the server's root, or under the API's when it has no leading slash."""
        url = self.address.root + route if route[0] == "/" else f"{self.address.base}/{route}"

        def read(exchange: Exchange) -> Page:
            return Page(exchange.response.status_code, _body(exchange))

        return self._send(url, tenant, None, read, (429,))[0]

    def redacted(self, text: str) -> str:
        """Server text made fit to print: servers echo keys, and may send terminal escapes."""
        for key in sorted(filter(None, self.keys.values()), key=len, reverse=True):
            # A key of a few letters would also match inside ordinary words.
            pattern = re.escape(key) if len(key) >= 6 else rf"(?<!\w){re.escape(key)}(?!\w)"
            text = re.sub(pattern, "[key]", text)
        return " ".join(printable(text[:300]).split())

    def _send(
        self,
        url: str,
        tenant: Tenant,
        body: bytes | None,
        read: Callable[[Exchange], T],
        busy: tuple[int, ...],
    ) -> tuple[T, int]:
        for attempt in range(1, MAX_ATTEMPTS + 1):
            self.budget.spend()
            wait_s = 0.05 * 2**attempt
            try:
                with self._transport.exchange(url, self.keys[tenant], body) as exchange:
                    self._reached = True
                    response = exchange.response
                    if response.status_code in busy and attempt < MAX_ATTEMPTS:
                        asked_s = retry_after_s(response.headers.get("retry-after"))
                        wait_s = max(wait_s, _bearable(url, asked_s or 0.0))
                    else:
                        return read(exchange), attempt
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                if not self._reached or attempt == MAX_ATTEMPTS:
                    raise _unreachable(url, error) from None
            except (httpx.RequestError, CutShort) as error:
                if attempt == MAX_ATTEMPTS:
                    cause = self.redacted(str(error)) or type(error).__name__
                    raise SidelightError(f"{url} failed {attempt} times running: {cause}") from None
            self.budget.hold(wait_s)
        raise AssertionError("the last attempt returns or raises")

    def _rejection(self, url: str, tenant: Tenant, exchange: Exchange) -> Rejected:
        status = exchange.response.status_code
        said = self.redacted(error_message(_body(exchange)))
        message = f"{url} answered HTTP {status}" + (f" ({said})" if said else "")
        if status in (401, 403):
            flag = "--api-key-env" if tenant == "first" else "--other-key-env"
            given = self.keys[tenant] is not None
            message += (
                f": the key from {flag} was refused" if given else f": give a key with {flag}"
            )
        elif 300 <= status < 400:
            message += ": redirects are not followed, so give the final URL"
        elif status == 404:
            message += ": check the URL and --model"
        return Rejected(message, status)


def _body(exchange: Exchange) -> str:
    body = bytearray()
    for chunk in writes(exchange):
        body += chunk.data
        if len(body) > MAX_PAGE_BYTES:
            break
    return body.decode("utf-8", "replace")


def _bearable(url: str, wait_s: float) -> float:
    if wait_s > MAX_RETRY_AFTER_S:
        raise SidelightError(
            f"{url} asks for a wait of {wait_s:.0f} s (Retry-After), above the limit of "
            f"{MAX_RETRY_AFTER_S:.0f} s: try again then, with a lower --rate"
        )
    return wait_s


def _unreachable(url: str, error: Exception) -> SidelightError:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return SidelightError(
            f"the certificate of {url} is not trusted: name its CA with --ca-file"
        )
    return SidelightError(
        f"cannot connect to {url} ({error or 'timed out'}): is the server running there?"
    )
