"""The facts that an engine's file may state. All but its names are optional."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Engine:
    name: str
    """As results record it."""
    title: str
    """As a sentence names it."""

    server_header: str | None = None
    owned_by: str | None = None
    """In the entries of `/v1/models`."""
    fingerprint: str | None = None
    """An answer's `system_fingerprint`."""
    info: tuple[str, str, str] | None = None
    """A route, and a field and value of its JSON."""
    banner: str | None = None
    """The text at `/`."""

    status_routes: tuple[str, ...] = ()
    """Routes that may show other tenants' activity."""
    counter_switches: Mapping[str, Any] = field(default_factory=dict)
    """The request fields that make it state more counters."""
    counter_headers: Mapping[str, str] = field(default_factory=dict)
    """The request headers that do."""
    force_output: Callable[[str], dict[str, Any]] | None = None
    """The request fields that make the model write one given string."""

    takes_salt: bool = False
    takes_cache_off: bool = False
    """Whether a request's `cache_prompt` decides if the cache is used."""
    takes_draft_cap: bool = False
    unsalted_apis: tuple[str, ...] = ()
    """APIs on which those two fields may be dropped, so that a request reads everyone's cache."""
    all_salted_since: tuple[int, int] | None = None
    """The first version, as `/version` gives it, known to drop them on none."""
    prefix_fields: Mapping[str, Any] = field(default_factory=dict)
    """Request fields that make the cache match from a prompt's first token only."""
    unsafe_paths: tuple[str, ...] = ()
    """Generating routes that the proxy cannot defend."""
    unsafe_headers: tuple[str, ...] = ()
    """Request headers that the proxy drops, whatever the engine."""

    advice: Mapping[str, str] = field(default_factory=dict)
    """From a check's name to what closes its leak, worded to follow "On ENGINE, "."""
    advice_tested: bool = False
    sampler_fix: str = ""
    """The command that starts it with the constant-time sampler."""

    @property
    def sampler_advice(self) -> str:
        return f"Start {self.title} as `{self.sampler_fix}`, with your usual arguments."

    @property
    def flag(self) -> str:
        """As `--engine` takes it."""
        return self.name.replace(".", "-")
