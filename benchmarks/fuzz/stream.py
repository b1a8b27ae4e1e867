"""Fuzz the event-stream parser, and the proxy's reading and shaping of what it finds.

python -m benchmarks.fuzz.stream -max_total_time=600
"""

import json
import random
import re
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris

from benchmarks.fuzz.guidance import instrument
from sidelight.protocols import sse
from sidelight.proxy.shaping.profiles import PROFILES
from sidelight.proxy.shaping.replay import replay

ODD_VALUES = [None, True, 0, -1, 2**70, 1.5, "", "a", "\ud83d", "\u2028", [], [{}], [None], {}]
KEYS = """choices delta index text content reasoning tool_calls function function_call arguments id
name finish_reason logprobs token_ids usage input_tokens cache_read_input_tokens timings draft_n
input_tokens_details type message response error created""".split()  # noqa: SIM905


def seeds():
    call = {"tool_calls": [{"index": 0, "function": {"arguments": "1"}}]}
    for delta in ({"content": "é"}, call):
        choice = {"index": 0, "delta": delta, "logprobs": {"content": [{"token": "a"}]}}
        body = {"choices": [choice], "created": 1, "usage": {"x_details": {"cached_tokens": 1}}}
        yield b"data: %s\n\n" % json.dumps(body).encode() * 4 + b"data: [DONE]\n\n"
    yield b'id: 1\r\nevent: message_start\r\ndata: {"message":{"usage":{}}}\r\n\r\n: x\r\r'
    for path in (Path(__file__).parents[3] / "shared/data/sse").glob("*.sse"):
        yield path.read_bytes()[:1500]


def disturb(value, rng):
    inner = list(value.values()) if isinstance(value, dict) else value
    nested = [item for item in inner if item and isinstance(item, dict | list)]
    if nested and rng.random() < 0.75:
        disturb(rng.choice(nested), rng)
    elif isinstance(value, dict):
        value[rng.choice([*value, *rng.sample(KEYS, 3)])] = rng.choice(ODD_VALUES)
    else:
        value.append(rng.choice(ODD_VALUES))


def mutate(data, max_size, seed):
    """Changed bytes seldom leave valid JSON, so half of the changes are made to an event's tree."""
    rng, lines = random.Random(seed), data.split(b"\n")
    position = rng.choice([n for n, line in enumerate(lines) if line[:7] == b"data: {"] or [None])
    if position is None or rng.random() < 0.5:
        return atheris.Mutate(data, max_size)
    try:
        body = json.loads(lines[position][6:])
    except (ValueError, RecursionError):
        return atheris.Mutate(data, max_size)
    disturb(body, rng)
    lines[position] = b"\n\n".join([b"data: " + json.dumps(body).encode()] * rng.randint(1, 3))
    return b"\n".join(lines)[:max_size]


def check(data):
    rng = random.Random(data)
    cuts = [rng.randint(0, len(data)) for _ in range(rng.randint(0, 3))]
    cuts += [found.end() for found in re.finditer(b"\n\n", data) if rng.random() < 0.5]
    cuts.sort()
    reads, parser = [data[a:b] for a, b in pairwise([0, *cuts, len(data)])], sse.Parser()
    assert [e for read in reads for e in parser.feed(read)] + parser.finish() == sse.parse(data)
    profile = replace(PROFILES["balanced"], frame_bytes=rng.randint(64, 700))
    frames = [
        frame for _, frame in replay([(0.2 + n / 10, r) for n, r in enumerate(reads)], profile)
    ]
    assert {len(frame) for frame in frames} == {profile.frame_bytes}
    events = sse.parse(b"".join(frames))
    assert events
    assert all(event.terminated for event in events)


if __name__ == "__main__":
    with TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        instrument("sidelight")
        atheris.Setup([*sys.argv, "-max_len=2500", corpus], check, custom_mutator=mutate)
        atheris.Fuzz()
