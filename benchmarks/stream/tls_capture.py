"""Score `audit capture`'s token lengths and accepted runs on a real TLS capture of llama.cpp.

    python -m benchmarks.stream.tls_capture [--answers N] [--score-only]

tcpdump records the port of a server that this script starts, so it needs the right to capture on
loopback. The truth, which the analysis never sees, is the client's plaintext for the lengths and
the engine's own log for the runs.
"""

import argparse
import functools
import json
import operator
import re
import time

import numpy as np

from benchmarks.stream.llama_server import OUT, SMALL, drafting, four_bit, llama_server, running
from sidelight.stream.analysis.writes import escaped_length
from sidelight.stream.client import prompts
from sidelight.stream.client.endpoint import Endpoint
from testbed.capture_scoring import score
from testbed.certificates import certificate

FOLDER = OUT / "tls"
CAPTURE, TRUTH, LOG = FOLDER / "llama.pcap", FOLDER / "truth.json", FOLDER / "engine.log"


def record(answers):
    FOLDER.mkdir(parents=True, exist_ok=True)
    key, cert = certificate(FOLDER)
    flags = [*drafting(four_bit(SMALL)), "--ssl-key-file", key, "--ssl-cert-file", cert]
    flags += ["--log-verbosity", "5"]
    asked = np.random.default_rng(0).permutation(
        functools.reduce(operator.iadd, prompts.TOPICS.values(), [])
    )[:answers]
    with llama_server(SMALL, *flags, log=LOG) as port:
        tcpdump = ["tcpdump", "-n", "-i", "lo", "-U", "-Z", "root", "-w", CAPTURE]
        tcpdump.append(f"host 127.0.0.1 and tcp port {port}")
        with (
            running(
                tcpdump,
                FOLDER / "tcpdump.log",
                "listening",
            ),
            Endpoint(f"https://127.0.0.1:{port}", key="A", ca_file=cert, timeout_s=900) as server,
        ):
            replies = [server.generate(str(text), max_tokens=64, temperature=0.7) for text in asked]
            time.sleep(1.5)  # libpcap hands packets over a buffer at a time, at least each second
    texts = [[text for chunk in reply.chunks for text in chunk.texts] for reply in replies]
    lengths = [list(map(escaped_length, answer)) for answer in texts]
    TRUTH.write_text(json.dumps({"lengths": lengths, "runs": logged_runs(lengths)}))


def logged_runs(lengths):
    """The first token, and then each step's accepted drafts and one more, to the answer's end."""
    steps = {}
    for task, accepted in re.findall(r"task (\d+) \| accepted (\d+)/", LOG.read_text("latin-1")):
        steps.setdefault(task, [1]).append(int(accepted) + 1)
    answers = []
    for runs, tokens in zip(steps.values(), map(len, lengths), strict=True):
        # With one token left to the limit, the engine drafts nothing and logs no step.
        ends = np.unique(np.minimum([*np.cumsum(runs), tokens], tokens))
        answers.append(np.diff(ends, prepend=0).tolist())
    return answers


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--answers", type=int, default=16)
    parser.add_argument("--score-only", action="store_true")
    options = parser.parse_args()
    if not options.score_only:
        record(options.answers)
    for name, (right, total) in score(CAPTURE, json.loads(TRUTH.read_text())).items():
        print(f"{name}: {right} of {total} exact ({right / total:.1%})")
