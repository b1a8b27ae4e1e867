"""Removes the response fields that state cache hits, draft acceptance or the engine's timings."""

import re
from typing import NamedTuple

from sidelight.protocols.wire_json import Json

# Only these places are searched, so a tool call's argument named "timings" is left alone.
_BLOCKS = frozenset(
    {
        "timings",
        "prompt_progress",
        "__verbose",
        "tokens_cached",
        "time_info",
        "stats",
        "metrics",
        "sglext",
        "kv_transfer_params",
    }
)
_WRAPPERS = frozenset({"message", "response", "x_groq"})
_WATCHED = _BLOCKS | _WRAPPERS | {"usage"}
_COUNTER = re.compile(r"cache|draft|accept|reject|spec_|specul|time|duration|_ms$|per_sec|_tps$")


class Drafts(NamedTuple):
    accepted: int
    proposed: int


def drafts_in(body: Json) -> Drafts | None:
    """The engine's own draft counts, in llama.cpp's or OpenAI's fields."""
    match body:
        case {"timings": {"draft_n_accepted": int(accepted), "draft_n": int(proposed)}}:
            return Drafts(accepted, proposed)
        case {
            "usage": {
                "completion_tokens_details": {
                    "accepted_prediction_tokens": int(accepted),
                    "rejected_prediction_tokens": int(rejected),
                }
            }
        }:
            return Drafts(accepted, accepted + rejected)
    return None


def may_have_counters(body: Json) -> bool:
    return not _WATCHED.isdisjoint(body)


def remove_counters(body: Json) -> bool:
    """Edits `body` in place, keeping token totals, and says whether anything changed."""
    changed = False
    for key in _WATCHED.intersection(body):
        if key in _BLOCKS:
            del body[key]
            changed = True
        elif isinstance(inner := body[key], dict):
            changed |= _clean_usage(inner) if key == "usage" else remove_counters(inner)
    return changed


def _clean_usage(usage: Json) -> bool:
    # Anthropic's `input_tokens` leaves out cached tokens, so it would state the hit by itself.
    for key in ("cache_read_input_tokens", "cache_creation_input_tokens"):
        if isinstance(usage.get(key), int) and isinstance(usage.get("input_tokens"), int):
            usage["input_tokens"] += usage[key]
    changed = False
    for key, value in list(usage.items()):
        if isinstance(value, dict) and not _COUNTER.search(key):
            changed |= _clean_usage(value)
        if key == "input_tokens_details":  # the responses API's types require this one
            usage[key], changed = (
                {**(value if type(value) is dict else {}), "cached_tokens": 0},
                True,
            )
        # vLLM's details are null on a miss and an object on a hit: neither may be left behind.
        elif _COUNTER.search(key) or (key.endswith("_details") and not value):
            del usage[key]
            changed = True
    return changed
