"""What classifiers that are trained on defended traces still learn.

    python -m benchmarks.proxy.leakage play       the recordings, through live proxies on loopback
    python -m benchmarks.proxy.leakage score      what those traces give away, and their cost
    python -m benchmarks.proxy.leakage buckets    other buckets, on the shaper's virtual clock

The recordings are those of `benchmarks.stream.record_streams`, less answers that were cut short.
"""

import asyncio
import json
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.proxy.loopback_rig import playing, steady_answer, upstream_socket, watch
from benchmarks.stream.record_streams import load, trace_of, writes_of
from sidelight.files.disk import write_atomic
from sidelight.proxy.launch import running
from sidelight.proxy.shaping.profiles import PROFILES, Buckets
from sidelight.proxy.shaping.replay import replay
from sidelight.stream.analysis.classifier import identify, separate
from sidelight.stream.analysis.features import response_features
from sidelight.stream.records import Trace

PLAYED = Path(__file__).parents[1] / "out" / "proxy_leakage.json"
WHISPER_LEAK = Path(__file__).parents[3] / "shared/data/whisper-leak"
SETS = ("topics", "fifty-0.3")
STARTS_A_SECOND = 15
CANDIDATES = [
    ((240, 2), (640, 1.5)),
    ((1000, 4), (4000, 3)),
    ((1000, 4), (8000, 3)),
    ((2000, 4), (16_000, 3)),
]


def natural(name):
    return [row for row in load(name) if row["finish_reason"] == "stop"]


def play():
    rows = [row | {"set": name} for name in SETS for row in natural(name)]
    np.random.default_rng().shuffle(rows)

    async def observe(sock, urls):
        async with playing(sock, [writes_of(row) for row in rows]):
            await asyncio.sleep(1.5)
            jobs = [(row, name, n) for n, row in enumerate(rows) for name in urls]
            seen = [watch(urls[name], n, n / STARTS_A_SECOND) for _, name, n in jobs]
            for (row, name, _), answer in zip(jobs, await asyncio.gather(*seen), strict=True):
                assert answer.whole
                row[name] = [(at_s, len(frame)) for at_s, frame in answer.chunks]

    sock, url = upstream_socket()
    with sock, ExitStack() as stack:
        options = {name: ("--engine", "vllm", "--profile", name) for name in PROFILES}
        urls = {name: stack.enter_context(running(url, *options[name])).url for name in PROFILES}
        uvloop.run(observe(sock, urls))
    write_atomic(PLAYED, json.dumps(rows))


def buckets_of(profile):
    """The two numbers that a profile declares, as an observer reads them off a trace."""

    def features(trace):
        return np.array([profile.start_ms.round_up(trace.gaps[0] * 1000 - 40), len(trace)])

    return features


def scored(traces, features=None):
    rng = np.random.default_rng(0)
    if len({trace.label for trace in traces}) == 2:
        found = separate(traces, rng, features)
        value = found.auprc
    else:
        found = identify(traces, rng, features)
        value = found.accuracy
    low, high = found.interval
    return f"{value:.1%} ({100 * low:.1f}–{100 * high:.1f}); chance {found.chance:.1%}"


def cost(defended, plain):
    size = sum(trace.sizes.sum() for trace in defended) / sum(trace.sizes.sum() for trace in plain)
    later_s = np.median([a.gaps.sum() - b.gaps.sum() for a, b in zip(defended, plain, strict=True)])
    return f"{size:.1f}× the bytes, ends {later_s:.1f} s later"


def with_request(rows, traces, features):
    """The request's size beside the response's features: the same observer sees both."""
    sizes = {id(trace): row["request_bytes"] for row, trace in zip(rows, traces, strict=True)}
    return lambda trace: np.append(features(trace), sizes[id(trace)])


def score():
    for name in SETS:
        rows = [row for row in json.loads(PLAYED.read_text()) if row["set"] == name]
        if not rows:
            continue
        plain = list(map(trace_of, rows))
        print(f"{name}, {len(rows)} answers\n  no defence: {scored(plain)}")
        for key, profile in PROFILES.items():
            traces = [trace_of(row, [(t, bytes(size)) for t, size in row[key]]) for row in rows]
            views = {
                "every feature": None,
                "buckets only": buckets_of(profile),
                "request and every feature": with_request(rows, traces, response_features),
                "request and buckets": with_request(rows, traces, buckets_of(profile)),
            }
            print(f"  {key}: {cost(traces, plain)}")
            for view, features in views.items():
                print(f"  {key}, {view}: {scored(traces, features)}", flush=True)
        requests = [Trace.of([r["request_bytes"]], [0], r["label"], r["group"]) for r in rows]
        print(f"  request size only: {scored(requests, lambda trace: trace.sizes)}", flush=True)


def whisper_leak():
    """GPT-4o's real arrival times. The captures hold no text, so each record becomes one token."""
    for path in sorted(WHISPER_LEAK.glob("*.jsonl")):
        for capture in map(json.loads, path.read_text().splitlines()):
            events = [data.decode() for _, data in steady_answer(len(capture["gaps"]) - 1)]
            reads = list(zip(np.cumsum(capture["gaps"]), events, strict=True))
            yield {"label": capture["class"], "group": capture["group"], "reads": reads}


def buckets():
    sets = {name: natural(name) for name in SETS} | {"whisper-leak": list(whisper_leak())}
    for start, end in CANDIDATES:
        profile = replace(PROFILES["strict"], start_ms=Buckets(*start), length_ms=Buckets(*end))
        print(f"start {start[0]}x{start[1]}, end {end[0]}x{end[1]}")
        for name, rows in filter(lambda item: item[1], sets.items()):
            traces = [trace_of(row, replay(writes_of(row), profile)) for row in rows]
            found = scored(traces, buckets_of(profile))
            print(f"  {name}: {found}; {cost(traces, list(map(trace_of, rows)))}", flush=True)


if __name__ == "__main__":
    {"play": play, "score": score, "buckets": buckets}[sys.argv[1]]()
