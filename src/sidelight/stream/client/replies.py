"""Turns a response, as it arrives, into a `Reply`."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from sidelight.errors import SidelightError
from sidelight.protocols import said_in
from sidelight.protocols.sse import Event, Parser
from sidelight.protocols.wire_json import Json
from sidelight.stream.client.transport import Exchange
from sidelight.stream.records import Chunk, Reply

MAX_ANSWER_BYTES = 16 * 2**20
MAX_CHUNKS = 100_000

_BLOCK = re.compile(rb".*?(?:\r\n\r\n|\n\n|\r\r)|.+", re.DOTALL)


class CutShort(SidelightError):
    """The answer stopped before its end; asking again may work."""


class NotJson(SidelightError):
    """An answer that was not to be streamed is no JSON object."""


def read_reply(exchange: Exchange, *, streamed: bool, max_tokens: int) -> Reply:
    response = exchange.response
    headers_s = exchange.elapsed_s()
    kind = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    if not streamed:
        reply = _whole(list(writes(exchange)))
    elif kind in ("application/json", "text/html", "application/x-ndjson"):
        raise _not_a_stream(kind)
    else:
        reply = parse_stream(writes(exchange), max_tokens)
        if not reply.payloads and kind != "text/event-stream":
            raise _not_a_stream(kind or "no content type")
        if not reply.payloads:
            raise CutShort("the stream held no events")
    headers = dict(response.headers)
    return replace(reply, headers=headers, headers_s=headers_s, end_s=exchange.elapsed_s())


def writes(exchange: Exchange) -> Iterator[Chunk]:
    """The server's writes. The HTTP parser yields each chunk apart, even when one read has many.

    A body without chunks has lost those boundaries, so there each event is taken as one write.
    """
    response = exchange.response
    framed = "transfer-encoding" in response.headers or "content-encoding" in response.headers
    counted = total = 0
    for index, data in enumerate(response.iter_bytes()):
        at_s = exchange.elapsed_s()
        total += len(data)
        if total > MAX_ANSWER_BYTES or index >= MAX_CHUNKS:
            raise SidelightError(
                f"an answer passed {MAX_ANSWER_BYTES // 2**20} MiB or {MAX_CHUNKS:,} chunks "
                "and never ended"
            )
        if framed:
            yield Chunk(at_s, response.num_bytes_downloaded - counted, data)
            counted = response.num_bytes_downloaded
        else:
            yield from (Chunk(at_s, len(block), block) for block in _BLOCK.findall(data))


def parse_stream(arriving: Iterable[Chunk], max_tokens: int | None = None) -> Reply:
    """Give each write the text of the events that it completes."""
    parser = Parser()
    chunks: list[Chunk] = []
    payloads: list[Json] = []
    done, deltas = False, 0

    def texts_of(events: list[Event]) -> tuple[str, ...]:
        nonlocal done
        done = done or any(event.data.strip() == "[DONE]" for event in events)
        found = [payload for event in events if (payload := _object(event.data)) is not None]
        payloads.extend(found)
        return tuple(text for payload in found if (text := _text(payload)))

    for chunk in arriving:
        chunks.append(replace(chunk, texts=texts_of(parser.feed(chunk.data))))
        deltas += len(chunks[-1].texts)
        # Some servers send a character at a time, hence the wide margin.
        if max_tokens is not None and deltas > 256 + 16 * max_tokens:
            raise SidelightError(
                f"the stream never ends: {deltas:,} deltas came for a limit of {max_tokens} tokens"
            )
    if last := texts_of(parser.finish()):
        chunks[-1] = replace(chunks[-1], texts=chunks[-1].texts + last)
    reply = Reply(chunks, payloads, end_s=chunks[-1].at_s if chunks else 0.0)
    if payloads and not (done or reply.finish_reason):
        raise CutShort("the stream ended with no finish reason and no [DONE]")
    return reply


def error_message(body: str) -> str:
    """The human part of an error body, in whichever shape the server chose."""
    message: Any = body
    try:
        message = json.loads(body)
    except (ValueError, RecursionError):
        return body
    while isinstance(message, dict) and (
        inner := message.get("error") or message.get("message") or message.get("detail")
    ):
        message = inner
    return message if isinstance(message, str) else json.dumps(message)


def _whole(chunks: list[Chunk]) -> Reply:
    payload = _object(b"".join(chunk.data for chunk in chunks))
    if payload is None:
        raise NotJson("the answer is not a JSON object: is this an OpenAI-style server?")
    if text := _text(payload):
        chunks[-1] = replace(chunks[-1], texts=(text,))
    return Reply(chunks, [payload])


def _object(data: str | bytes) -> dict[str, Any] | None:
    try:
        payload = json.loads(data)
    except (ValueError, RecursionError):
        return None
    if not isinstance(payload, dict):
        return None
    if payload.get("error"):
        raise CutShort(f"the server reported: {error_message(json.dumps(payload))}")
    return payload


def _text(payload: Json) -> str:
    return "".join(text for _, text in said_in(payload))


def _not_a_stream(kind: str) -> SidelightError:
    return SidelightError(
        f'the server does not stream: it answered "stream": true with {kind[:40]}, '
        "and an audit needs text/event-stream"
    )
