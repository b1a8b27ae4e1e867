"""The proxy's own errors, in the form that each API's clients read."""

from sidelight.protocols.wire_json import Json, dump

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(api: str | None, status: int, code: str, message: str) -> bytes:
    """Return a JSON error body in the format of `api`, or in OpenAI's format if that is None."""
    return dump(_error(api, status, code, message))


def error_event(api: str | None, code: str, message: str, sequence_number: int) -> bytes:
    """Return the JSON of the error event that ends a failed stream."""
    error = _error(api, 502, code, message)
    if api == "responses":
        # The event's own fields are flat, but OpenAI's clients raise only for a nested `error`.
        error = error["error"] | {"type": "error", "sequence_number": sequence_number} | error
    return dump(error)


def _error(api: str | None, status: int, code: str, message: str) -> Json:
    message = f"sidelight: {message}"
    if api and api.startswith("ollama"):
        return {"error": message, "code": code}
    if api == "messages":
        kind = _ANTHROPIC_TYPES.get(
            status, "invalid_request_error" if status < 500 else "api_error"
        )
        return {"type": "error", "error": {"type": kind, "message": message, "code": code}}
    kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
