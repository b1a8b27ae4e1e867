"""Simulated hits of two panels, each of twelve strips and eight blocks, and one fault."""

import pytest

from sidelight.gemm.decode.steps import read_steps

ROUND, BEAT, PACKING, BLOCK = 2500, 30_000, 60_000, 400_000
FIRST_BLOCK = PACKING + 12 * BEAT


def hits():
    blocks, strips, kernels = [], [], []
    for began in (0, FIRST_BLOCK + 8 * BLOCK):
        own = [began + PACKING + at * BEAT for at in range(12)]
        further = [began + FIRST_BLOCK + at * BLOCK for at in range(8)]
        blocks += [began, *further]
        strips += own
        kernels += [time + ROUND for time in own] + [time + PACKING for time in further]
    return blocks, strips, kernels


def counted(*lines):
    block = read_steps(*map(sorted, lines), ROUND).block
    return len(block) - block.sum(), block.sum()


@pytest.mark.parametrize(
    "false_strips",
    [
        [],
        [time + lag for time in hits()[0][1:9] for lag in (0, PACKING)],
        [PACKING + 5 * BEAT + BEAT // 2],
        [FIRST_BLOCK + 3 * BLOCK + 4 * BEAT + at * BEAT for at in range(3)],
    ],
    ids=["none", "beside every block's packing", "between two beats", "a burst among blocks"],
)
def test_false_hits_on_strips_add_none(false_strips):
    blocks, strips, kernels = hits()
    assert counted(blocks, strips + false_strips, kernels)[0] == 24


def test_a_strip_that_was_missed_altogether_is_counted_by_its_time():
    blocks, strips, kernels = hits()
    del strips[6], kernels[6]
    assert counted(blocks, strips, kernels) == (24, 16)
