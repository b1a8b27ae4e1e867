import json
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidelight.protocols.sse import Event, EventTooLarge, Parser, parse

BROKEN = {
    "CRLF": (b"data: a\r\n\r\ndata: b\r\n\r\n", ["a", "b"]),
    "bare CR": (b"data: a\r\rdata: b\r\r", ["a", "b"]),
    "mixed line ends": (b"data: a\r\n\rdata: b\n\r\ndata: c\r\r\n", ["a", "b", "c"]),
    "no space": (b"data:a\n\ndata:  b\n\n", ["a", " b"]),
    "wide characters": ("data: é漢🙂\n\n".encode(), ["é漢🙂"]),
    "U+2028": ('data: {"a":"x\u2028y\x85z\x0c"}\n\n'.encode(), ['{"a":"x\u2028y\x85z\x0c"}']),
    "comments": (b": ping\n\n: data: no\ndata: a\n\n", ["a"]),
    "comment after id": (b"id: 1\n: note\n\ndata: a\n\n", ["a"]),
    "bare colon": (b":\n\n:\ndata: a\n:\n\n", ["a"]),
    "unknown fields": (b"retry: 5\nfoo: bar\nDATA: no\ndata: a\n\n", ["a"]),
    "several data lines": (b"data: a\ndata\ndata: b\n\n", ["a\n\nb"]),
    "byte order mark": (b"\xef\xbb\xbfdata: a\n\n\xef\xbb\xbfdata: no\n\n", ["a"]),
    "invalid UTF-8": (b"data: a\xffb\n\n", ["a\ufffdb"]),
    "empty choices": (b'data: {"choices":[]}\n\n', ['{"choices":[]}']),
    "no final blank line": (b"data: a\n\ndata: [DONE]\n", ["a", "[DONE]"]),
}


def in_pieces(stream, cuts, **options):
    parser = Parser(**options)
    pieces = [stream[a:b] for a, b in pairwise([0, *sorted(cuts), len(stream)])]
    return [event for piece in pieces for event in parser.feed(piece)] + parser.finish()


def assert_same_at_any_split(stream):
    whole = parse(stream)
    assert in_pieces(stream, range(len(stream))) == whole
    for cut in range(len(stream) + 1):
        assert in_pieces(stream, [cut]) == whole


def reference(stream):
    """The standard's algorithm on a whole stream."""
    events, data = [], []
    for line in re.split("\r\n|\r|\n", stream.decode("utf-8-sig", "replace"))[:-1]:
        field, _, value = line.partition(":")
        if not line and data:
            events.append("\n".join(data))
            data = []
        elif field == "data":
            data.append(value.removeprefix(" "))
    return events


@pytest.mark.parametrize("case", BROKEN)
def test_streams_that_broke_other_parsers(case):
    stream, expected = BROKEN[case]
    assert [event.data for event in parse(stream)] == expected
    assert_same_at_any_split(stream)


def test_recorded_streams_parse_at_any_split(shared_data):
    paths = sorted((shared_data / "sse").glob("*.sse"))
    assert len(paths) == 5
    for path in paths:
        stream = path.read_bytes()
        events = parse(stream)
        assert len(events) == stream.count(b"data: ")
        assert sum(event.wire_bytes for event in events) == events[-1].end == len(stream)
        assert all(event.data == "[DONE]" or json.loads(event.data) for event in events)
        assert_same_at_any_split(stream)


@pytest.mark.parametrize("ending", [b"\n", b"\r", b"\r\n"])
def test_an_event_is_sized_and_delivered_with_its_last_byte(ending):
    block = b"event: e" + ending + b"id: 7" + ending + b"data: hello" + ending + ending
    parser = Parser()
    for count in (1, 2):
        assert parser.feed(block[:-1]) == []
        assert parser.feed(block[-1:]) == [Event("hello", "e", "7", len(block), count * len(block))]


def test_a_cut_event_is_marked():
    assert [event.terminated for event in parse(b'data: a\n\ndata: {"b')] == [True, False]


@pytest.mark.parametrize("piece", [b"x" * 30, b"data: x\n", b": comment\n"])
def test_an_endless_event_is_refused(piece):
    with pytest.raises(EventTooLarge, match="100 bytes"):
        in_pieces(piece * 20, range(0, 100, 7), max_event_bytes=100)


def test_the_limit_is_for_one_event_and_not_the_stream():
    assert len(parse(b"data: x\n\n: ping\n\n" * 100, max_event_bytes=9)) == 100


PARTS = [b"data", b"event", b"id", b":", b" ", b"\n", b"\r", b"\r\n", b"x", "🙂".encode(), b"\xff"]


@settings(max_examples=500, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([*PARTS, b"data: ", b"\n\n"]), max_size=40).map(b"".join),
    st.lists(st.integers(0, 120), max_size=12),
)
def test_any_bytes_at_any_split_follow_the_standard(stream, cuts):
    events = parse(stream)
    assert [event.data for event in events if event.terminated] == reference(stream)
    assert in_pieces(stream, [min(cut, len(stream)) for cut in cuts]) == events
    assert in_pieces(stream, range(len(stream))) == events
    again = parse(b"".join(event.encode() for event in events))
    assert [(e.data, e.name, e.id) for e in again] == [(e.data, e.name, e.id) for e in events]
