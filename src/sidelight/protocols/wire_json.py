"""JSON as the proxy reads and writes it."""

import json
import re
from typing import Any

from pydantic_core import from_json

Json = dict[str, Any]

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def load_object(text: str | bytes) -> Json | None:
    """The object in `text`, or None if it holds anything else."""
    try:
        # Three times as fast as `json`. Cached values would be one more cache between tenants.
        value = from_json(text, cache_strings="keys")
    except ValueError:
        value = _with_half_surrogates(text.encode() if isinstance(text, str) else text)
    return value if isinstance(value, dict) else None


def _with_half_surrogates(text: bytes) -> object:
    """Engines split a character between tokens this way, and only `json` reads it."""
    try:
        from_json(_SURROGATE.sub(rb"\\u00", text), cache_strings=False)  # bounds the nesting
        return json.loads(text)
    except ValueError:
        return None


def dump(value: object) -> bytes:
    text = _encode(value)
    if not text.isascii():
        # Legal in JSON, but clients that use `str.splitlines` take these for line ends.
        for character in "\x85\u2028\u2029":
            text = text.replace(character, f"\\u{ord(character):04x}")
    return text.encode("utf-8", "backslashreplace")  # half a surrogate pair stays a JSON escape


def error_body(code: str, message: str) -> bytes:
    """An error that the OpenAI and Anthropic clients both raise."""
    error = {"type": "proxy_error", "code": code, "message": f"sidelight proxy: {message}"}
    return dump({"type": "error", "error": error})
