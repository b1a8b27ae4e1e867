"""What leaves an end of a link, with ticks given by hand."""

import asyncio
import random
from itertools import groupby
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.protocol import Protocol, Side

from sidelight.proxy.link import history, rates
from sidelight.proxy.link.overload import LinkLimit
from sidelight.proxy.link.responses import Head, ResponseReader, ResponseWriter
from sidelight.proxy.link.streams import WINDOW_BYTES, Kind, LinkError, Streams
from sidelight.proxy.link.wire import Wire

SECOND = rates.TICKS_A_SECOND


def sizes_on_the_wire(uses, linger_s=30):
    """The size of each tick's write. A use is its first tick, its last, and its upload's size."""

    async def run():
        streams, transport = Streams(), Mock(is_closing=lambda: False)
        wire = Wire(Protocol(Side.CLIENT), streams, 2048, lambda: None, linger_s)
        wire.connection_made(transport)
        proxy, held, sizes = Protocol(Side.SERVER), {}, []
        proxy.send_binary(bytes(2048))
        (idle,) = proxy.data_to_send()
        while wire.takes_requests:
            tick = len(sizes)
            for use in uses:
                if use[0] == tick:
                    held[use] = streams.open()
                    held[use].credit = 2**30
                    held[use].write(bytes(use[2]))
                elif use[1] == tick:
                    streams.close(held[use])
            if not tick % (5 * SECOND):
                wire.data_received(idle)
            wire.make()
            sizes.append(wire.write())
        return sizes

    return asyncio.run(run())


def test_any_ordinary_use_within_one_period_looks_the_same():
    nothing_much = sizes_on_the_wire([(0, 2, 10)])
    assert nothing_much == [2048 + 8] * 60 * SECOND + [8]
    assert sizes_on_the_wire([(0, 400, 60_000)]) == nothing_much
    assert sizes_on_the_wire([(0, 50, 30_000), (51, 90, 500), (60, 470, 20_000)]) == nothing_much


def test_a_later_use_keeps_the_link_up_for_another_period():
    assert len(sizes_on_the_wire([(0, 2, 10), (31 * SECOND, 32 * SECOND, 10)])) == 90 * SECOND + 1


def test_a_large_upload_climbs_on_a_whole_second_and_comes_down_with_the_period():
    sizes = sizes_on_the_wire([(5, 100, 200_000), (165, 400, 2_000_000)])
    runs = [(size, len(list(ticks)) / SECOND) for size, ticks in groupby(sizes[:-1])]
    assert runs == [(2048 + 8, 1), (16_384 + 8, 10), (65_536 + 14, 19), (2048 + 8, 30)]


def test_the_stated_bits_count_every_series_of_sizes():
    series = {(first, second) for first in range(31) for second in range(first, 31)}
    assert 2 ** rates.growth_bits() == pytest.approx(len(series))


@given(
    st.lists(st.sampled_from([None, None, 0, 1, 4, 700, 2056]), min_size=1, max_size=30),
    st.sampled_from([512, 2048, 65_536]),
)
def test_the_proxy_skips_only_padding_however_the_bytes_are_split_or_joined(cuts, size):
    async def run():
        far, ours, client, unread = [], Streams(), Protocol(Side.CLIENT), b""
        wire = Wire(Protocol(Side.SERVER), Streams(far.append), size, lambda: None)
        wire.connection_made(Mock())
        stream = ours.open()
        for number, cut in enumerate(cuts):
            stream.write(b"x" * (number % 3 == 0))
            client.send_binary(ours.pack(size))
            (frame,) = client.data_to_send()
            if cut is None:
                unread += frame
            else:
                wire.data_received(unread + frame[:cut])
                unread = frame[cut:]
        wire.data_received(unread)
        assert await far[0].read() == b"x" * len(cuts[::3])
        assert wire.takes_requests

    asyncio.run(run())


def test_a_silent_link_fails_its_requests():
    async def run():
        wire = Wire(Protocol(Side.CLIENT), Streams(), 2048, lambda: None, 30)
        wire.connection_made(Mock())
        stream = wire.streams.open()
        for _ in range(10 * SECOND + 1):
            wire.make()
            wire.write()
        await stream.read()

    with pytest.raises(LinkError, match="nothing came for 10 s"):
        asyncio.run(run())


@given(st.lists(st.integers(0, 20_000), min_size=1, max_size=40), st.sampled_from([512, 2048]))
def test_streams_arrive_whole_in_frames_of_the_given_size(lengths, size):
    async def run():
        far, sent = [], [random.Random(n).randbytes(n) for n in lengths]
        ours, theirs = Streams(), Streams(far.append)
        for data in sent:
            stream = ours.open()
            stream.write(data)
            stream.end()
        while any(frame := ours.pack(size)):
            assert len(frame) == size
            theirs.unpack(frame)
        assert [(await stream.read(), stream.ending) for stream in far] == [
            (data, Kind.END) for data in sent
        ]

    asyncio.run(run())


def test_a_stream_that_is_not_read_holds_up_no_other_and_causes_no_climb():
    async def run():
        far = []
        ours, theirs = Streams(), Streams(far.append)
        ours.open().write(bytes(4 * WINDOW_BYTES))
        for _ in range(10):
            theirs.unpack(ours.pack(65_536))
        assert ours.backlog_bytes == 0
        ours.open().write(b"small")
        theirs.unpack(ours.pack(2048))
        assert (len(await far[0].read()), await far[1].read()) == (WINDOW_BYTES, b"small")
        ours.unpack(theirs.pack(2048))
        assert ours.backlog_bytes == 3 * WINDOW_BYTES

    asyncio.run(run())


@given(st.lists(st.binary(min_size=1, max_size=9).map(lambda b: b.ljust(9, b"\0")), max_size=12))
def test_any_frame_is_read_or_ends_the_link(records):
    streams = Streams(lambda _: None)
    try:
        streams.unpack(b"".join(records))
    except LinkError:
        return
    assert len(streams) <= len(records)


@given(st.lists(st.binary(max_size=300), max_size=6), st.integers(1, 50))
def test_a_response_is_read_back_however_it_is_split(parts, step):
    head, writer = Head(200, [(b"location", b"a:b")], None), ResponseWriter()
    data, reader = b"".join([writer.head(head), *map(writer.body, parts)]), ResponseReader()
    first, *rest = [
        item for at in range(0, len(data), step) for item in reader.feed(data[at : at + step])
    ]
    assert (first, b"".join(rest)) == (head, b"".join(parts))


def test_an_agents_prompt_is_found_again_after_many_calls_of_a_sub_agent():
    async def run():
        sent, prompt = history.Sent(), random.Random(0).randbytes(50_000)
        sent.keep(b"main", prompt, len(prompt), "key")
        for number in range(1, 30):
            sent.keep(bytes([number]), random.Random(number).randbytes(2000), 2000, "key")
        assert sent.closest(prompt + b"more", "key", lambda: None) == b"main"
        assert sent.closest(prompt, "another", lambda: None) == history.NO_TOKEN

    asyncio.run(run())


def test_kept_requests_stay_within_their_budget_even_while_in_use():
    async def run():
        store, third = history.Store(), 20 * 2**20
        for token in b"abcd":
            store.keep(token, None, third)
        assert list(store.entries) == list(b"bcd")
        in_use = list(store.entries.values())
        store.keep(b"e", None, third)
        assert not store.entries
        in_use.clear()
        store.keep(b"f", None, third)
        assert list(store.entries) == [b"f"]

    asyncio.run(run())


def test_a_worker_takes_fewer_links_only_while_its_timers_do_not_run():
    async def run():
        now = Mock(return_value=0)
        limit = LinkLimit(1500, now)
        assert not limit.review(1400)
        await asyncio.sleep(0.2)
        now.return_value = 5  # the timer has fired, so the time that passed does not count
        assert not limit.review(1400)
        assert (limit.links, limit.is_overloaded) == (1500, False)
        now.return_value = 6
        assert not limit.review(1400)  # one pause
        now.return_value = 7
        assert limit.review(1400)
        assert (limit.links, limit.is_overloaded) == (1260, True)
        await asyncio.sleep(0.2)
        assert not limit.is_overloaded
        now.return_value = 60
        assert not limit.review(10)
        assert limit.links == 1500

    asyncio.run(run())
