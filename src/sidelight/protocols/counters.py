"""Removes the response fields that state cache hits, draft acceptance or the engine's timings."""

import re
from typing import NamedTuple

from sidelight.protocols.wire_json import Json

# What the model or the client wrote is not searched: a tool's argument may be named "timings".
_CONTENT = frozenset(
    """content text input arguments prompt instructions tools tool_choice response_format action
    environment embedding embeddings context tokens token_ids prompt_token_ids logit_bias logprobs
    top_logprobs prompt_logprobs prompt_cache_key prompt_cache_retention prompt_cache_options
    cache_control error detail""".split()  # noqa: SIM905
)
_PLAIN = frozenset({"id", "object", "created", "model", "index", "type", "role", "finish_reason"})
_BLOCKS = frozenset(
    """timings prompt_progress __verbose time_info stats metrics sglext meta_info routed_experts
    kv_transfer_params ec_transfer_params""".split()  # noqa: SIM905
)
_COUNTER = re.compile(
    r"cache|draft|accept|reject|(?:^|_)spec_|specul|time(?!stamp|out|zone)|timing|duration|latency"
    r"|ttft|_ms$|per_sec|_tps$",
    re.IGNORECASE,
)
_STATED_IN_WORDS = re.compile(r"cache_?(?:hit|status)|routed_experts", re.IGNORECASE)
# Clients' types require these, so they read 0.
_OLLAMA_TIMES = frozenset(f"{part}_duration" for part in ("total", "load", "prompt_eval", "eval"))
_INPUT_DETAILS = {"cached_tokens": 0, "cache_write_tokens": 0}
_PASSED_OVER = _CONTENT | _PLAIN

SWITCHES = (
    *("timings_per_token", "return_progress", "verbose", "response_fields", "_debug_render_only"),
    *("return_meta_info", "return_cached_tokens_details", "return_spec_tokens_details"),
    *("return_routed_experts", "routed_experts_prompt_start"),
)
"""Request fields that make an engine state more, or state it under another name."""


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


def remove_counters(node: object) -> bool:
    """Edits `node` in place, at any depth, keeping token totals. Says whether anything changed."""
    changed = False
    if type(node) is list:
        for item in node:
            changed |= remove_counters(item)
    elif type(node) is dict:
        for key in node.keys() - _PASSED_OVER:
            value = node[key]
            if key in _OLLAMA_TIMES:
                node[key], changed = 0, True
            elif _is_counter(key, value):
                del node[key]
                changed = True
            elif type(value) is dict and key == "usage":
                changed |= _clean_usage(value)
            elif value:
                changed |= remove_counters(value)
    return changed


def _is_counter(key: str, value: object) -> bool:
    """Words are mostly the client's own, as the entries of `metadata` are."""
    if type(value) is str:
        return _STATED_IN_WORDS.fullmatch(key) is not None
    return key in _BLOCKS or _COUNTER.search(key) is not None


def _clean_usage(usage: Json) -> bool:
    # Anthropic's `input_tokens` leaves out cached tokens, so it would state the hit by itself.
    for key in ("cache_read_input_tokens", "cache_creation_input_tokens"):
        if isinstance(usage.get(key), int) and isinstance(usage.get("input_tokens"), int):
            usage["input_tokens"] += usage[key]
    changed = False
    for key, value in list(usage.items()):
        counts = key in _BLOCKS or _COUNTER.search(key)
        if not counts:
            changed |= _clean_usage(value) if type(value) is dict else remove_counters(value)
        if key == "input_tokens_details":
            usage[key], changed = (value if type(value) is dict else {}) | _INPUT_DETAILS, True
        # vLLM's details are null on a miss and an object on a hit: neither may be left behind.
        elif counts or (key.endswith("_details") and not value):
            del usage[key]
            changed = True
    return changed
