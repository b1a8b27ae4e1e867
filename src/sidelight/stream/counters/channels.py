"""Each way of asking a server, with all the counters that a request can switch on."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from sidelight.engines import ENGINES
from sidelight.protocols.wire_json import Json
from sidelight.stream.client.endpoint import MAX_ATTEMPTS, REFUSALS, Endpoint, Tenant
from sidelight.stream.records import Reply


@dataclass(frozen=True)
class Channel:
    endpoint: Endpoint
    api: str
    stream: bool
    switches: Json = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.api}, {'streamed' if self.stream else 'unstreamed'}"

    def ask(
        self,
        prompt: str,
        tokens: int,
        tenant: Tenant = "first",
        *,
        hot: bool = False,
        cacheable: int = 0,
        attempts: int = MAX_ATTEMPTS,
    ) -> Reply:
        return self.endpoint.generate(
            prompt,
            max_tokens=tokens,
            temperature=float(hot),
            tenant=tenant,
            api=self.api,
            stream=self.stream,
            cacheable=cacheable,
            extra=self.switches,
            headers={
                k: v for engine in ENGINES.values() for k, v in engine.counter_headers.items()
            },
            attempts=attempts,
        )

    def switched_on(self) -> "Channel":
        """With every switch that the server takes. A gateway can hide which engine it serves."""
        known = {k: v for engine in ENGINES.values() for k, v in engine.counter_switches.items()}
        if self._takes(known):
            return replace(self, switches=known)
        self.ask("Say hello.", 1, attempts=2)
        return replace(self, switches={k: v for k, v in known.items() if self._takes({k: v})})

    def _takes(self, switches: Json) -> bool:
        try:
            replace(self, switches=switches).ask("Say hello.", 1, attempts=1)
        except REFUSALS:
            return False
        return True


def channels_of(endpoint: Endpoint) -> Iterator[Channel]:
    return (Channel(endpoint, api, stream) for api in endpoint.surfaces for stream in (True, False))
