"""The beats that frames leave on, with a clock that moves only when the metronome blocks."""

import asyncio
from dataclasses import replace

import pytest

from sidelight.proxy.shaping.pacing import Metronome, Pacer, beat_s
from sidelight.proxy.shaping.profiles import PROFILES

PROFILE = replace(PROFILES["balanced"], tick_ms=10)


class Clock:
    now_s = 100.0012

    def metronome(self):
        return Metronome(PROFILE, lambda: self.now_s, self.spend)

    def spend(self, seconds):
        self.now_s += seconds


def written_at(*streams):
    """When each stream writes, given its offset and the time that each of its frames takes."""
    clock = Clock()
    metronome = clock.metronome()

    async def stream(offset_s, costs_s):
        pacer, moments = Pacer(metronome, offset_s), []
        for tick, cost_s in enumerate(costs_s, 1):
            await pacer.to_make(tick / 100)
            clock.spend(cost_s)
            await pacer.to_write(tick / 100)
            moments.append(clock.now_s)
        return moments

    async def together():
        return await asyncio.gather(*(stream(*arguments) for arguments in streams))

    return asyncio.run(together())


def test_the_time_that_a_frame_takes_to_make_does_not_move_it():
    (moments,) = written_at((0, [0, 0.0003, 0.0041, 0]))
    assert moments == pytest.approx([100.015, 100.025, 100.035, 100.045], abs=1e-9)


def test_nor_does_another_streams_work_on_the_same_beat():
    _, moments = written_at((0.005, [0.002]), (0, [0]))
    assert moments == pytest.approx([100.015], abs=1e-9)


def test_lateness_does_not_accumulate():
    (moments,) = written_at((0, [0.017, 0, 0]))
    assert moments == pytest.approx([100.027, 100.027, 100.035], abs=1e-9)


def test_a_stream_that_goes_leaves_the_beat_to_the_others():
    async def one_of_two():
        pacer = Pacer(Clock().metronome())
        gone, staying = pacer.to_write(0), pacer.to_write(0)
        gone.cancel()
        await asyncio.wait_for(staying, 30)
        return pacer.elapsed_s

    assert asyncio.run(one_of_two()) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(("tick_ms", "beat_ms"), [(5, 5), (7, 3.5), (80, 5)])
def test_a_tick_is_a_whole_number_of_beats(tick_ms, beat_ms):
    assert beat_s(replace(PROFILE, tick_ms=tick_ms)) == pytest.approx(beat_ms / 1000)
