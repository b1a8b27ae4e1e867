from functools import partial

import numpy as np
import pytest
import torch

from sidelight.sampling import nucleus_sizes, sample_top_p, top_p_filter
from tests.sampling.reference import TORCH_TYPES, assert_kept

pytestmark = pytest.mark.usefixtures("path")


@pytest.mark.parametrize("gap", [13, 17, 20.5, 21.5, 23])
def test_a_long_tail_of_tiny_probabilities_keeps_its_mass(gap):
    row = np.full(262_144, -gap, dtype=np.float32)
    row[7] = 0
    tail = 1 - 1 / (1 + (len(row) - 1) * np.exp(-gap))
    for p in (1 - tail / 2, 1 - tail / 10):
        assert_kept(row, p, np.isfinite(top_p_filter(row, p)))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("level", [0, 1, -100])
def test_logits_one_step_apart_are_ranked_exactly(dtype, level):
    low = dtype(level)
    row = np.array([low, np.nextafter(low, dtype(np.inf)), low])
    assert np.isfinite(top_p_filter(row, 0.2)).tolist() == [False, True, False]
    assert np.isfinite(top_p_filter(row, 0.5)).tolist() == [True, True, False]


@pytest.mark.parametrize("dtype", TORCH_TYPES)
@pytest.mark.parametrize("p", [0, 5e-324, 1e-30, 1e-8])
def test_a_tiny_p_keeps_the_best_token(dtype, p):
    logits = torch.tensor([0.5, 2, -1, 2], dtype=dtype)
    assert top_p_filter(logits, p).isfinite().tolist() == [False, True, False, False]
    assert sample_top_p(logits, p) == 1


@pytest.mark.parametrize("dtype", TORCH_TYPES)
def test_p_of_one_drops_no_finite_logit(dtype):
    logits = torch.tensor([90, -300, torch.finfo(dtype).min, -torch.inf, 0], dtype=dtype)
    assert torch.equal(top_p_filter(logits, 1.0), logits)


def test_ties_keep_only_as_many_as_needed_from_the_lowest_index():
    row = np.zeros(1000, dtype=np.float32)
    row[::2] = -0.0
    assert np.flatnonzero(np.isfinite(top_p_filter(row, 0.3005))).tolist() == list(range(301))


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_views_are_read_as_their_values_and_left_alone(wrap):
    block = np.random.default_rng(0).normal(size=(3, 5, 80)).astype(np.float32)
    whole = wrap(block.copy())
    for view in (whole[:, -1, :], whole[..., ::3], whole.swapaxes(0, 2)):
        expected = top_p_filter(np.array(view.tolist(), dtype=np.float32), 0.8)
        assert top_p_filter(view, 0.8).tolist() == expected.tolist()
    assert whole.tolist() == block.tolist()


def test_p_may_hold_one_value_a_row():
    logits = np.zeros((2, 2, 10))
    p = np.array([[0.05, 0.25], [0.55, 1.0]])
    assert nucleus_sizes(logits, p).tolist() == [[1, 3], [6, 10]]
    assert nucleus_sizes(logits, p[..., None]).tolist() == [[1, 3], [6, 10]]
    with pytest.raises(ValueError, match="one a row"):
        top_p_filter(logits, [0.1, 0.2, 0.3])


def test_an_empty_batch_gives_an_empty_answer():
    assert top_p_filter(np.zeros((0, 9)), 0.9).shape == (0, 9)
    assert sample_top_p(np.zeros((0, 9)), 0.9).shape == (0,)


@pytest.mark.parametrize("dtype", TORCH_TYPES)
@pytest.mark.parametrize("bad", [[0, np.nan], [0, -np.nan], [0, np.inf], [-np.inf, -np.inf]])
@pytest.mark.parametrize("function", [top_p_filter, sample_top_p, partial(sample_top_p, top_k=1)])
def test_a_row_that_is_no_distribution_is_refused(dtype, bad, function):
    with pytest.raises(ValueError, match="finite"):
        function(torch.tensor([[0, 1], bad, [1, 0]], dtype=dtype), 0.9)


@pytest.mark.parametrize("p", [-0.1, 1.1, np.nan, [0.5, 2]])
def test_p_outside_its_range_is_refused(p):
    with pytest.raises(ValueError, match="p must lie between 0 and 1"):
        top_p_filter(np.zeros((2, 4)), p)


@pytest.mark.parametrize("shape", [(), (3, 0)])
def test_logits_need_a_vocabulary(shape):
    with pytest.raises(ValueError, match="vocabulary"):
        top_p_filter(np.zeros(shape), 0.9)


def test_logits_that_need_gradients_are_accepted():
    assert nucleus_sizes(torch.zeros(10, requires_grad=True), 0.25) == 3
