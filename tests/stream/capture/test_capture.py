import gzip
import json
import struct
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidelight.errors import SidelightError
from sidelight.stream.capture import reader as capture
from sidelight.stream.capture.reader import read_captures
from testbed.captures import COOKED, COOKED_2, RAW, VLAN, Packet, conversation, pcap, pcapng

ANSWERS = [
    [(0.2, 310), (0.03, 261), (0.0, 259), (0.04, 3000), (0.03, 264), (0.01, 27)],
    [(0.3, 311), (0.02, 270), (0.02, 258)],
]
SIZES = [[size for _, size in answer] for answer in ANSWERS]
PACKETS = conversation(ANSWERS)
LINE = '{"class": "Tax", "group": 7, "sizes": [300, 261], "gaps": [0.5, 0.25]}'


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("capture") / "traffic"

    def run(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_captures([path])

    return run


def sizes(found):
    return [trace.sizes.tolist() for trace in found.traces]


FORMS = {
    "ethernet": lambda: pcap(PACKETS),
    "ipv6": lambda: pcap(PACKETS, ipv6=True),
    "vlan": lambda: pcap(PACKETS, VLAN),
    "vxlan": lambda: pcap(PACKETS, "vxlan"),
    "geneve with options, headers only": lambda: pcap(PACKETS, "geneve", ipv6=True, snap=176),
    "cooked": lambda: pcap(PACKETS, COOKED),
    "cooked 2": lambda: pcap(PACKETS, COOKED_2, ipv6=True),
    "raw": lambda: pcap(PACKETS, RAW),
    "big-endian nanoseconds": lambda: pcap(PACKETS, order=">", nano=True),
    "headers only": lambda: pcap(PACKETS, snap=96),
    "gzip": lambda: gzip.compress(pcap(PACKETS)),
    "pcapng": lambda: pcapng(PACKETS),
    "big-endian pcapng": lambda: pcapng(PACKETS, ">"),
    "wrapping numbers": lambda: pcap(conversation(ANSWERS, first_sequence=2**32 - 2000)),
    "split headers": lambda: pcap(conversation(ANSWERS, mss=3)),
    "every packet twice": lambda: pcap([packet for packet in PACKETS for _ in range(2)]),
    "no opening": lambda: pcap(PACKETS[5:]),
    "plain HTTP": lambda: pcap(conversation(ANSWERS, mss=9000, tls=False)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_one_conversation_gives_the_same_answers(read, form):
    found = read(FORMS[form]())
    assert (sizes(found), found.warnings) == (SIZES, [])
    for trace, answer in zip(found.traces, ANSWERS, strict=True):
        assert trace.gaps == pytest.approx([gap for gap, _ in answer], abs=1e-5)


@settings(max_examples=40)
@given(st.integers(40, 1460), st.integers(40, 1460), st.randoms(use_true_random=True))
def test_segments_may_come_in_any_order_and_again_at_another_size(read, mss, other_mss, random):
    packets = conversation(ANSWERS, mss=mss)
    again = [p for p in conversation(ANSWERS, mss=other_mss) if p.data and random.random() < 0.3]
    rest = [*packets[2:], *again]
    random.shuffle(rest)
    assert sizes(read(pcap([*packets[:2], *rest]))) == SIZES


def test_connections_that_overlap_or_reuse_ports_stay_apart(read):
    other = conversation(ANSWERS[1:], port=40001)
    reused = conversation(ANSWERS[:1], first_sequence=99)
    packets = [*sorted([*PACKETS, *other], key=lambda packet: packet.at_s), *reused]
    assert sorted(sizes(read(pcap(packets)))) == sorted([*SIZES, *SIZES])


@pytest.mark.parametrize("mss", [30, 1460])
def test_cleartext_http2_gives_each_streams_frames_apart(read, mss):
    def frame(kind, stream, size):
        return (size - 9).to_bytes(3) + struct.pack(">BBI", kind, 0, stream) + bytes(size - 9)

    opening = frame(4, 0, 15)
    asked = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + opening + frame(1, 1, 90) + frame(1, 3, 90)
    turns = sorted((n, 2 * s + 1, size) for s in (0, 1) for n, size in enumerate(SIZES[s]))
    answered = opening + b"".join(frame(0, s, size) + frame(8, 0, 13) for _, s, size in turns)
    packets = [
        Packet(0.001 * at, from_client, at, 16, sent[at : at + mss])
        for from_client, sent in ((True, asked), (False, answered))
        for at in range(0, len(sent), mss)
    ]
    assert sizes(read(pcap(packets))) == SIZES
    with pytest.raises(SidelightError, match="HTTP/2 must be captured from its opening"):
        read(pcap([packet for packet in packets if packet.sequence]))


def test_session_tickets_are_no_answer_even_when_a_request_falls_between_them(read):
    assert sizes(read(pcap(conversation([[(0.001, 255)], [(0.001, 255)], *ANSWERS])))) == SIZES


def test_a_lost_packet_costs_its_own_record_and_a_warning(read):
    found = read(pcap([packet for packet in PACKETS if len(packet.data) != 261]))
    assert sizes(found) == [[310, 259, 3000, 264, 27], SIZES[1]]
    assert "missed data in 1 place" in found.warnings[0]


def test_a_cut_file_gives_what_came_before_the_cut(read):
    found = read(pcap(PACKETS)[:-9])
    assert sizes(found) == [SIZES[0], SIZES[1][:-1]]
    assert "ends in the middle of a packet" in found.warnings[0]


@pytest.mark.parametrize(
    "content",
    [
        LINE,
        f"\ufeff\r\n{LINE}\r\n\r\n",
        LINE.encode("utf-16"),
        gzip.compress(LINE.encode(), mtime=0),
        LINE.upper().replace("7,", '"7", "note": "extra",'),
        (Path(__file__).parents[2] / "formats" / "traces-1.jsonl").read_bytes(),
    ],
)
def test_json_lines_read_the_same_however_they_were_saved(read, content):
    (trace,) = read(content).traces
    assert (trace.label, trace.group) == ("tax", "7")
    assert (trace.sizes.tolist(), trace.gaps.tolist()) == ([300, 261], [0.5, 0.25])


def test_one_step_back_of_the_clock_is_no_error(read):
    (trace,) = read(json.dumps({"sizes": [9] * 20, "gaps": [0.1] * 19 + [-1.9]})).traces
    assert trace.gaps[-1] == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no answers found"),
        (f"{LINE}\nsizes,gaps", "line 2 is not JSON"),
        ('{"sizes": [1, 2, 3], "gaps": [1]}', "3 sizes but 1 gaps"),
        ('{"sizes": [1.5], "gaps": [1]}', "not a count of bytes"),
        ('{"sizes": [1], "gaps": [-1]}', "not a wait"),
        ('{"sizes": [1], "gaps": [NaN]}', "not a usable number"),
        ('{"sizes": [1], "gaps": [1], "schema": 2}', "upgrade"),
        ("[" * 100_000, "not JSON"),
        (b"\x1f\x8b not gzip", "traffic: "),
        (pcap(PACKETS, 127), "link type 127"),
        (pcap([]), "no answers found"),
        (pcap(PACKETS[:1]).replace(b"\x40\x06", b"\x40\x2f"), "GRE"),
        (gzip.compress(b"\n" * 2**24, mtime=0) * 4, "blank ones included"),
        (gzip.compress(pcap([]) + bytes(2**20), mtime=0), "empty packets"),
        (pcap([]) + struct.pack("<IIII", 0, 0, 2**31, 2**31), "damaged"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_bad_input_names_the_file_and_the_cause(read, content, message):
    with pytest.raises(SidelightError, match=message) as refusal:
        read(content)
    assert "traffic: " in str(refusal.value)


@settings(max_examples=200)
@given(st.booleans(), st.dictionaries(st.integers(0, 1500), st.integers(0, 255), max_size=12))
def test_a_damaged_capture_is_read_or_refused_but_never_crashes(read, newer, damage):
    content = bytearray((pcapng if newer else pcap)(conversation([[(0.1, 30)] * 4], tls=newer)))
    for at, byte in damage.items():
        content[at % len(content)] = byte
    with suppress(SidelightError):
        assert all(len(trace.sizes) == len(trace.gaps) for trace in read(bytes(content)).traces)


def peak_bytes(path):
    tracemalloc.start()
    try:
        return read_captures([path]), tracemalloc.get_traced_memory()[1]
    except SidelightError as error:
        return error, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_payloads_are_not_held_in_memory(tmp_path):
    (tmp_path / "big").write_bytes(pcap(conversation([[(0.01, 16000)] * 600], mss=16000)))
    found, peak = peak_bytes(tmp_path / "big")
    assert (len(found.traces[0]), peak < 2**20) == (600, True)


def test_a_compressed_line_with_no_end_is_refused_at_its_limit(tmp_path):
    (tmp_path / "bomb").write_bytes(gzip.compress(b"1" * 2**24) * 8)
    error, peak = peak_bytes(tmp_path / "bomb")
    assert ("limit of 16 MiB" in str(error), peak < 2**26) == (True, True)


@pytest.mark.parametrize("content", [f"{LINE}\n" * 9, pcap(PACKETS)], ids=["lines", "pcap"])
def test_too_many_records_are_refused(read, monkeypatch, content):
    monkeypatch.setattr(capture, "MAX_WRITES", 8)
    with pytest.raises(SidelightError, match="above the limit"):
        read(content)


@pytest.mark.parametrize("content", [b" " * 9999, pcap(PACKETS)], ids=["spaces", "pcap"])
def test_the_limit_counts_what_a_gzip_expands_to(read, monkeypatch, content):
    monkeypatch.setattr(capture, "MAX_EXPANDED_BYTES", 4096)
    with pytest.raises(SidelightError, match="expands past the limit"):
        read(gzip.compress(content))
