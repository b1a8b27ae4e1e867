"""How tenants' caches are kept apart: by a request field, by a tag in the prompt, or by both."""

from dataclasses import replace
from typing import Literal, NamedTuple

from sidelight.engines import ENGINES, Engine
from sidelight.protocols.api import Api
from sidelight.protocols.wire_json import Json

Mode = Literal["auto", "salt", "prefix", "off"]

PLAIN = Engine(name="plain", title="this upstream")
UNKNOWN = Engine(name="unknown", title="unknown", takes_salt=True, takes_cache_off=True)
UNIDENTIFIED = replace(
    UNKNOWN,
    name="unidentified",
    unsafe_paths=tuple(path for engine in ENGINES.values() for path in engine.unsafe_paths),
    unsalted_apis=tuple(name for engine in ENGINES.values() for name in engine.unsalted_apis),
)

# Each of these would let a client choose, join or reopen a cache.
CACHE_FIELDS = (
    *("cache_salt", "extra_key", "cache_prompt", "n_cache_reuse", "id_slot", "session_params"),
    *("kv_transfer_params", "ec_transfer_params"),
)


class Isolation(NamedTuple):
    fields: Json
    """Added to the request."""
    tagged: bool = False
    instead: Json | None = None
    """The fields for a prompt that cannot be tagged, if any would isolate it."""


def is_guessed(engine: Engine) -> bool:
    return engine in (UNKNOWN, UNIDENTIFIED)


def isolation_of(mode: Mode, engine: Engine, api: Api | None, salt: str) -> Isolation:
    """`api` is None for embeddings, which a tag would change."""
    if mode == "off" or (mode == "auto" and engine is PLAIN):
        return Isolation({})
    salted: Json = {"cache_salt": salt} if engine.takes_salt else {}
    fields = salted | ({"cache_prompt": False} if engine.takes_cache_off else {})
    if mode == "salt" and not fields:
        return Isolation({"cache_salt": salt})
    if api is None:
        return Isolation({} if mode == "prefix" and is_guessed(engine) else fields)
    honoured = bool(fields) and api.name not in engine.unsalted_apis and not api.at_root
    if mode != "prefix":
        return Isolation(fields, tagged=not honoured)
    beside = {} if is_guessed(engine) else {**salted, **engine.prefix_fields}
    return Isolation(beside, tagged=True, instead=fields if honoured else None)


def describe(mode: Mode, engine: Engine) -> tuple[str, str]:
    """What the log calls the isolation of a chat request, and a warning if it needs one."""
    if mode == "off" or (mode == "auto" and engine is PLAIN):
        return "off", "no cache isolation is requested from this upstream"
    takes_fields = engine.takes_salt or engine.takes_cache_off
    if mode == "prefix" or (mode == "auto" and not takes_fields):
        return "prefix", ""
    if not takes_fields:
        return "salt", f"{engine.title} is not known to honour cache_salt: use --isolation prefix"
    if engine is UNIDENTIFIED:
        return "salt", "until /v1/models answers, every engine's precautions apply (see --engine)"
    if engine is UNKNOWN:
        return "salt", (
            "sending both cache_salt and cache_prompt=false; check them with `sidelight audit "
            "endpoint --checks prompt-cache`, and use --isolation prefix if they have no effect"
        )
    return "salt" if engine.takes_salt else "no-cache", ""
