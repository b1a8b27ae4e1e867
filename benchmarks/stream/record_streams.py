"""Record llama.cpp's answers, bytes and arrival times, for the analyses that replay them.

    python -m benchmarks.stream.record_streams fifty-0.3 fifty-1.0 topics [--rounds N] [--seconds S]

The engine is SmolLM2-135M, for which its own 4-bit copy drafts unless --no-draft is given.
A run continues where the last one stopped, so delete out/recordings before changing that.
"""

import argparse
import json
import math
import time
from collections import Counter

import numpy as np

from benchmarks.stream.llama_server import OUT, SMALL, drafting, four_bit, llama_server
from sidelight.stream.client import prompts
from sidelight.stream.client.budget import Budget
from sidelight.stream.client.endpoint import Endpoint
from sidelight.stream.client.replies import parse_stream
from sidelight.stream.records import Chunk, Trace

FOLDER = OUT / "recordings"
STALL_S = 3
FIFTY = [(str(index), prompt) for index, prompt in enumerate(prompts.FIFTY)]
TOPICS = [(label, prompt) for label, asked in prompts.TOPICS.items() for prompt in asked]
SETS = {"fifty-0.3": (FIFTY, 0.3, 6), "fifty-1.0": (FIFTY, 1.0, 6), "topics": (TOPICS, 1.0, 1)}


def load(name):
    path = FOLDER / f"{name}.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def writes_of(row):
    return [(at_s, text.encode()) for at_s, text in row["reads"]]


def reply_of(row):
    return parse_stream(Chunk(at_s, len(data), data) for at_s, data in writes_of(row))


def trace_of(row, writes=None):
    """What the network saw of a recording, or of the (seconds, bytes) that a defence made of it."""
    times, data = zip(*(writes or writes_of(row)), strict=True)
    return Trace.of(list(map(len, data)), np.diff([0.0, *times]), row["label"], row["group"])


def missing(name, rounds):
    labelled, _, default_rounds = SETS[name]
    done = Counter(row["prompt"] for row in load(name))
    for round_ in range(rounds or default_rounds):
        for index in np.random.default_rng().permutation(len(labelled)):
            label, prompt = labelled[index]
            if done[prompt] <= round_:
                # Topics hold out prompts; identification holds out whole rounds.
                yield label, str(index if name == "topics" else round_), prompt


def record(server, name, label, group, prompt):
    """Whether the answer was kept. One during which the machine stalled is not."""
    reply = server.generate(prompt, max_tokens=256, temperature=SETS[name][1])
    if reply.trace().gaps.max() > STALL_S:
        return False
    row = {
        "label": label,
        "group": group,
        "prompt": prompt,
        "request_bytes": reply.request_bytes,
        "finish_reason": reply.finish_reason,
        "headers_s": reply.headers_s,
        "reads": [[chunk.at_s, chunk.data.decode()] for chunk in reply.chunks],
    }
    with (FOLDER / f"{name}.jsonl").open("a") as file:
        file.write(json.dumps(row) + "\n")
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", choices=SETS)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--seconds", type=float, default=math.inf)
    parser.add_argument("--no-draft", action="store_true")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    drafts = [] if options.no_draft else drafting(four_bit(SMALL))
    flags = [*drafts, "-np", 1, "--cache-ram", "0"]
    jobs = [(name, *job) for name in options.sets for job in missing(name, options.rounds)]
    with (
        llama_server(SMALL, *flags, log=FOLDER / f"{options.sets[0]}.log") as port,
        Endpoint(
            f"http://127.0.0.1:{port}", key="A", budget=Budget(10**5), timeout_s=900
        ) as server,
    ):
        for job in jobs:
            while time.monotonic() < deadline and not record(server, *job):
                pass


if __name__ == "__main__":
    main()
