"""Fuzz the capture reader: pcap, pcapng, JSON lines, and each of them compressed.

python -m benchmarks.fuzz.capture -max_total_time=600
"""

import gzip
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris

from benchmarks.fuzz.guidance import instrument
from sidelight.errors import SidelightError
from sidelight.stream.capture.reader import read_captures
from testbed.captures import COOKED_2, VLAN, conversation, pcap, pcapng

CORPUS = Path(__file__).parents[1] / "out" / "fuzz" / "capture"


def seeds():
    answers = [[(0.1, 40), (0.0, 31), (0.02, 33)]] * 2
    tls, plain = conversation(answers), conversation(answers, tls=False, mss=20)
    yield from (pcap(tls, snap=90), pcap(plain, VLAN), pcap(plain, COOKED_2, ipv6=True))
    yield from (pcapng(tls), pcapng(plain, ">"), gzip.compress(pcap(plain)))
    yield b'{"schema": 1, "class": "a", "group": 1.0, "sizes": [3, 4], "gaps": [0.5, 1e-3]}\n'


def read(path, data):
    path.write_bytes(data)
    try:
        traces = read_captures([path]).traces
    except SidelightError:
        return
    assert all(len(t.sizes) == len(t.gaps) and (t.sizes >= 0).all() for t in traces)
    assert all((t.gaps >= 0).all() for t in traces)


if __name__ == "__main__":
    CORPUS.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (CORPUS / f"seed-{number}").write_bytes(seed)
    with TemporaryDirectory() as folder:
        arguments = [*sys.argv, f"-artifact_prefix={CORPUS}-", str(CORPUS)]
        instrument("sidelight.stream", "dpkt")
        atheris.Setup(arguments, lambda data: read(Path(folder) / "input", data))
        atheris.Fuzz()
